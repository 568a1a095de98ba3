// A node of the autograd graph whose backward pass is written in Rust. src/function.rs declares it.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "errors.h"

namespace {

using torch::autograd::variable_list;
using Closure = std::unique_ptr<void, void (*)(void *)>;
// Fills one new tensor or null for each input, or returns a message that lives as long as the closure.
using Backward = const char *(*)(void *closure, const at::Tensor *gradient, const bool *needed, at::Tensor **out);

struct SconceBackward : torch::autograd::Node {
  SconceBackward(Closure closure, Backward backward) : closure(std::move(closure)), backward(backward) {}

  variable_list apply(variable_list &&incoming) override {
    std::scoped_lock lock(mutex_);
    TORCH_CHECK(closure != nullptr, "cannot go backward through a fused kernel a second time");
    TORCH_CHECK(!at::GradMode::is_enabled(), "a fused kernel has no second derivative");
    const size_t count = num_outputs();
    variable_list gradients(count);
    if (!incoming[0].defined()) {
      return gradients;
    }
    c10::SmallVector<bool, 4> needed(count);
    c10::SmallVector<at::Tensor *, 4> made(count, nullptr);
    for (size_t input = 0; input < count; ++input) {
      needed[input] = task_should_compute_output(input);
    }
    const char *fault = backward(closure.get(), &incoming[0], needed.data(), made.data());
    TORCH_CHECK(fault == nullptr, fault);
    for (size_t input = 0; input < count; ++input) {
      if (std::unique_ptr<at::Tensor> gradient{made[input]}) {
        gradients[input] = std::move(*gradient);
      }
    }
    return gradients;
  }

  void release_variables() override {
    std::scoped_lock lock(mutex_);
    closure.reset();
  }

  Closure closure;
  Backward backward;
};

} // namespace

extern "C" {

// `release(closure)` is called exactly once, even on failure.
char *sconce_record(const at::Tensor *const *inputs, size_t count, const at::Tensor *output, void *closure,
                    Backward backward, void (*release)(void *)) {
  return guarded([&] {
    Closure held(closure, release);
    torch::autograd::edge_list edges;
    edges.reserve(count);
    bool is_needed = false;
    for (size_t input = 0; input < count; ++input) {
      edges.push_back(torch::autograd::impl::gradient_edge(*inputs[input]));
      is_needed |= inputs[input]->requires_grad();
    }
    if (is_needed && at::GradMode::is_enabled()) {
      std::shared_ptr<SconceBackward> node(new SconceBackward(std::move(held), backward), torch::autograd::deleteNode);
      node->set_next_edges(std::move(edges));
      torch::autograd::set_history(*output, node);
    }
  });
}

} // extern "C"
