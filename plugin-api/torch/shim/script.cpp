// TorchScript modules, with the buffers and signatures that tch does not show. src/script.rs declares it.

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/csrc/jit/serialization/import.h>

#include "errors.h"

namespace {

using torch::jit::Module;
// Is given a name, and a new tensor or null. What the flag means is the caller's to say.
using Take = void (*)(void *closure, const char *name, at::Tensor *tensor, bool flag);

void flatten(const c10::IValue &value, const std::string &name, void *closure, Take take) {
  if (value.isTensor()) {
    take(closure, name.c_str(), new at::Tensor(value.toTensor()), false);
  } else if (value.isTuple()) {
    const auto schema = value.toTupleRef().type()->schema();
    size_t index = 0;
    for (const auto &element : value.toTupleRef().elements()) {
      flatten(element, schema ? schema->arguments()[index++].name() : "", closure, take);
    }
  } else if (value.isList()) {
    for (const auto &element : value.toListRef()) {
      flatten(element, "", closure, take);
    }
  } else if (value.isGenericDict()) {
    for (const auto &entry : value.toGenericDict()) {
      flatten(entry.value(), entry.key().isString() ? entry.key().toStringRef() : "", closure, take);
    }
  }
}

} // namespace

extern "C" {

char *sconce_script_load(const char *path, int gpu, Module **out, bool *is_traced) {
  return guarded([&] {
    auto module = std::make_unique<Module>(torch::jit::load(path, gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, gpu)));
    // Tracing leaves its inputs in the file, unless told not to. It also turns `training` into a constant.
    auto graph = module->get_method("forward").graph()->copy();
    torch::jit::Inline(*graph);
    bool has_modes = false, asks_mode = false;
    torch::jit::DepthFirstGraphNodeIterator nodes(graph);
    while (const torch::jit::Node *node = nodes.next()) {
      const std::string kind = node->kind().toQualString();
      has_modes |= kind == "aten::batch_norm" || kind.find("dropout") != std::string::npos;
      asks_mode |= kind == "prim::GetAttr" && node->s(c10::attr::name) == "training";
    }
    *is_traced = (has_modes && !asks_mode) || caffe2::serialize::PyTorchStreamReader(path).hasRecord("traced_inputs.pkl");
    *out = module.release();
  });
}

// `torch.nn.functional.batch_norm` refuses one value a channel, but a rank's part may be just that.
char *sconce_script_allow_single_rows(Module *module) {
  return guarded([&] {
    for (const auto &method : module->get_methods()) {
      auto graph = method.graph();
      torch::jit::Inline(*graph);
      std::vector<torch::jit::Node *> refusals;
      torch::jit::DepthFirstGraphNodeIterator nodes(graph);
      while (torch::jit::Node *node = nodes.next()) {
        if (node->kind() == c10::prim::RaiseException && node->input(0)->node()->kind() == c10::aten::format) {
          const auto text = torch::jit::constant_as<std::string>(node->input(0)->node()->input(0));
          if (text && text->starts_with("Expected more than 1 value per channel")) {
            refusals.push_back(node);
          }
        }
      }
      for (torch::jit::Node *node : refusals) {
        node->destroy();
      }
    }
  });
}

void sconce_script_free(Module *module) noexcept { delete module; }

// The flag is set for parameters, and not for buffers.
char *sconce_script_tensors(const Module *module, void *closure, Take take) {
  return guarded([&] {
    for (const auto &parameter : module->named_parameters()) {
      take(closure, parameter.name.c_str(), new at::Tensor(parameter.value), true);
    }
    for (const auto &buffer : module->named_buffers()) {
      take(closure, buffer.name.c_str(), new at::Tensor(buffer.value), false);
    }
  });
}

// The flag is set for arguments that have a default.
char *sconce_script_arguments(const Module *module, const char *method, bool *exists, void *closure, Take take) {
  return guarded([&] {
    const auto found = module->find_method(method);
    *exists = found.has_value();
    if (found) {
      for (const auto &argument : c10::ArrayRef(found->function().getSchema().arguments()).slice(1)) {
        take(closure, argument.name().c_str(), nullptr, argument.default_value().has_value());
      }
    }
  });
}

char *sconce_script_call(Module *module, const char *method, bool training, size_t count, const char *const *names,
                         const at::Tensor *const *tensors, void *closure, Take take) {
  return guarded([&] {
    // The optimiser rewrites a graph after a few calls, which would make a resumed run round differently.
    torch::jit::GraphOptimizerEnabledGuard plain(false);
    for (auto part : module->modules()) {
      if (part.hasattr("training")) {
        part.setattr("training", training);
      }
    }
    torch::jit::Kwargs arguments;
    for (size_t index = 0; index < count; ++index) {
      arguments.emplace(names[index], *tensors[index]);
    }
    flatten(module->get_method(method)({}, arguments), "", closure, take);
  });
}

} // extern "C"
