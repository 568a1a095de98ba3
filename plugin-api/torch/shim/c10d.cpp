// PyTorch's TCP store and its Gloo process group. src/c10d.rs declares them for Rust.

#include <ATen/ops/from_blob.h>
#include <c10/util/Logging.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "errors.h"

namespace {

using Store = c10::intrusive_ptr<c10d::Store>;
using Gloo = c10::intrusive_ptr<c10d::ProcessGroupGloo>;
using Milliseconds = std::chrono::milliseconds;

std::vector<uint8_t> bytes(const char *text) { return {text, text + strlen(text)}; }

char *text(const std::vector<uint8_t> &bytes) { return strndup(bytes.empty() ? "" : reinterpret_cast<const char *>(bytes.data()), bytes.size()); }

at::Tensor view(const void *data, int64_t count, at::ScalarType type = at::kByte) {
  return at::from_blob(const_cast<void *>(data), {count}, at::dtype(type));
}

} // namespace

extern "C" {

// With a `listener` of 0 or more, this process serves the store on that socket, which it gives up.
char *sconce_store_open(const char *host, uint16_t port, int listener, int64_t timeout, Store **out) {
  return guarded([&] {
    // c10d logs each lost connection with a backtrace, though it also throws.
    if (getenv("TORCH_CPP_LOG_LEVEL") == nullptr) {
      FLAGS_caffe2_log_level = c10::GLOG_FATAL;
    }
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = listener >= 0;
    options.waitWorkers = false;
    options.timeout = Milliseconds(timeout);
    if (options.isServer) {
      options.masterListenFd = listener;
    }
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
  });
}

void sconce_store_close(Store *store) noexcept { delete store; }

char *sconce_store_set(Store *store, const char *key, const char *value) {
  return guarded([&] { (*store)->set(key, bytes(value)); });
}

// `out` stays null if the key is not there.
char *sconce_store_get(Store *store, const char *key, char **out) {
  return guarded([&] {
    if ((*store)->check({key})) {
      *out = text((*store)->get(key));
    }
  });
}

char *sconce_store_set_first(Store *store, const char *key, const char *value, char **out) {
  return guarded([&] { *out = text((*store)->compareSet(key, {}, bytes(value))); });
}

char *sconce_gloo_open(Store *store, const char *prefix, int rank, int size, const char *place, bool is_interface,
                       int64_t timeout, Gloo **out) {
  return guarded([&] {
    using Group = c10d::ProcessGroupGloo;
    auto options = Group::Options::create(Milliseconds(timeout));
    options->threads = 1;
    options->devices.push_back(is_interface ? Group::createDeviceForInterface(place) : Group::createDeviceForHostname(place));
    *out = new Gloo(c10::make_intrusive<Group>(c10::make_intrusive<c10d::PrefixStore>(prefix, *store), rank, size, options));
  });
}

void sconce_gloo_close(Gloo *gloo) noexcept { delete gloo; }

// `reduce` is 0 for the sum, 1 for the least and 2 for the greatest.
char *sconce_gloo_all_reduce(Gloo *gloo, void *data, int64_t count, int scalar_type, int reduce) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{view(data, count, static_cast<at::ScalarType>(scalar_type))};
    c10d::AllreduceOptions options;
    options.reduceOp = reduce == 0 ? c10d::ReduceOp::SUM : reduce == 1 ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX;
    (*gloo)->allreduce(tensors, options)->wait();
  });
}

char *sconce_gloo_all_to_all(Gloo *gloo, const void *input, const int64_t *input_sizes, void *output,
                             const int64_t *output_sizes) {
  return guarded([&] {
    const int size = (*gloo)->getSize();
    std::vector<int64_t> inputs(input_sizes, input_sizes + size), outputs(output_sizes, output_sizes + size);
    at::Tensor from = view(input, c10::sum_integers(inputs)), to = view(output, c10::sum_integers(outputs));
    (*gloo)->alltoall_base(to, from, outputs, inputs)->wait();
  });
}

char *sconce_gloo_transfer(Gloo *gloo, void *data, int64_t size, int peer, bool sends) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{view(data, size)};
    (sends ? (*gloo)->send(tensors, peer, 0) : (*gloo)->recv(tensors, peer, 0))->wait();
  });
}

} // extern "C"
