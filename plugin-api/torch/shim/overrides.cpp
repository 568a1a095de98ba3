// Puts Rust in the place of some of libtorch's operators, through the dispatcher. src/overrides.rs declares it.

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/batch_norm_native.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/instance_norm_native.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>

#include "errors.h"

namespace {

using at::Scalar;
using at::Tensor;
using Maybe = const std::optional<Tensor> &;

// The dispatcher warns of each kernel that is replaced, which here is the point.
struct Quiet : c10::WarningHandler {
  void process(const c10::Warning &) override {}
};

template <typename Define> void replace(c10::DispatchKey key, Define &&define) {
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  define(*new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__));
}

// Sets `out` to `beta * out + alpha * a @ b`, all float32 of two or three dimensions. Returns false if it failed.
using Multiply = bool (*)(const Tensor *out, const Tensor *a, const Tensor *b, float beta, float alpha);

std::atomic<Multiply> multiply{nullptr};
std::atomic<bool> widens_bfloat16{false}, widens_float16{false};

// What is wrong or unusual goes to libtorch's own kernel, which has the right answer or the right error.
bool is_routed(int64_t dims, const Tensor *addend, const Tensor &a, const Tensor &b) {
  const auto type = a.scalar_type();
  const bool is_wanted = type == at::kFloat ? multiply != nullptr
                                            : (type == at::kBFloat16 && widens_bfloat16) || (type == at::kHalf && widens_float16);
  if (!is_wanted || b.scalar_type() != type || a.dim() != dims || b.dim() != dims || a.size(-1) != b.size(-2) ||
      a.numel() == 0 || b.numel() == 0 || (dims == 3 && a.size(0) != b.size(0))) {
    return false;
  }
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  return addend == nullptr || (addend->scalar_type() == type && at::is_expandable_to(addend->sizes(), shape));
}

bool can_fill(const Tensor &out, const Tensor &a, const Tensor &b) {
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  return out.sizes() == at::IntArrayRef(shape) && out.scalar_type() == a.scalar_type() && out.is_contiguous() &&
         !out.is_alias_of(a) && !out.is_alias_of(b);
}

// With an undefined `out`, the result is a new tensor.
Tensor product(Tensor out, const Tensor *addend, const Tensor &a, const Tensor &b, float beta, float alpha) {
  if (a.scalar_type() != at::kFloat) {
    const Tensor wide = addend == nullptr ? Tensor() : addend->to(at::kFloat);
    const Tensor result = product({}, addend == nullptr ? nullptr : &wide, a.to(at::kFloat), b.to(at::kFloat), beta, alpha);
    return out.defined() ? out.copy_(result) : result.to(a.scalar_type());
  }
  if (!out.defined()) {
    at::DimVector shape(a.sizes());
    shape.back() = b.size(-1);
    out = at::empty(shape, a.options());
  }
  if (beta != 0 && !out.is_same(*addend)) {
    out.copy_(*addend);
  }
  if (const Multiply own = multiply) {
    TORCH_CHECK(own(&out, &a, &b, beta, alpha), "a matrix product failed");
    return out;
  }
  return a.dim() == 2 ? at::cpu::addmm_(out, a, b, beta, alpha) : at::cpu::baddbmm_(out, a, b, beta, alpha);
}

template <int Dims, auto Plain> Tensor mm(const Tensor &a, const Tensor &b) {
  return is_routed(Dims, nullptr, a, b) ? product({}, nullptr, a, b, 0, 1) : Plain(a, b);
}

template <int Dims, auto Plain> Tensor &mm_out(const Tensor &a, const Tensor &b, Tensor &out) {
  if (!is_routed(Dims, nullptr, a, b) || !can_fill(out, a, b)) {
    return Plain(a, b, out);
  }
  product(out, nullptr, a, b, 0, 1);
  return out;
}

template <int Dims, auto Plain>
Tensor addmm(const Tensor &addend, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
  return is_routed(Dims, &addend, a, b) ? product({}, &addend, a, b, beta.toFloat(), alpha.toFloat())
                                        : Plain(addend, a, b, beta, alpha);
}

template <int Dims, auto Plain>
Tensor &addmm_(Tensor &out, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
  if (!is_routed(Dims, &out, a, b) || !can_fill(out, a, b)) {
    return Plain(out, a, b, beta, alpha);
  }
  product(out, &out, a, b, beta.toFloat(), alpha.toFloat());
  return out;
}

// Takes the input, the running mean and variance, the weight and the bias, of which all but the first may be null.
// Gives a new tensor, or returns a message that was made with `malloc`.
using Normalise = char *(*)(const void *closure, const Tensor *const *tensors, double momentum, double eps, Tensor **out);

thread_local Normalise normalise = nullptr;
thread_local const void *normaliser = nullptr;

Tensor batch_norm(const Tensor &x, Maybe weight, Maybe bias, Maybe mean, Maybe variance, bool training, double momentum,
                  double eps, bool cudnn) {
  if (normalise == nullptr || !training || x.dim() < 2) {
    return at::native::batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn);
  }
  const auto given = [](Maybe tensor) { return tensor && tensor->defined() ? &*tensor : nullptr; };
  const Tensor *tensors[] = {&x, given(mean), given(variance), given(weight), given(bias)};
  Tensor *out = nullptr;
  const std::unique_ptr<char, void (*)(void *)> fault(normalise(normaliser, tensors, momentum, eps, &out), free);
  TORCH_CHECK(fault == nullptr, fault.get());
  return *std::unique_ptr<Tensor>(out);
}

// libtorch builds it on `batch_norm`, but its statistics are each example's own.
Tensor instance_norm(const Tensor &x, Maybe weight, Maybe bias, Maybe mean, Maybe variance, bool uses_input, double momentum,
                     double eps, bool cudnn) {
  const auto restore = c10::make_scope_exit([before = std::exchange(normalise, nullptr)] { normalise = before; });
  return at::native::instance_norm(x, weight, bias, mean, variance, uses_input, momentum, eps, cudnn);
}

} // namespace

extern "C" {

char *sconce_route_products(Multiply own, bool bfloat16, bool float16) {
  return guarded([&] {
    multiply = own, widens_bfloat16 = bfloat16, widens_float16 = float16;
    if (own == nullptr && !bfloat16 && !float16) {
      return;
    }
    [[maybe_unused]] static const bool once = (replace(c10::DispatchKey::CPU, [](torch::Library &aten) {
      aten.impl("mm", mm<2, at::cpu::mm>).impl("mm.out", mm_out<2, at::cpu::mm_outf>);
      aten.impl("bmm", mm<3, at::cpu::bmm>).impl("bmm.out", mm_out<3, at::cpu::bmm_outf>);
      aten.impl("addmm", addmm<2, at::cpu::addmm>).impl("addmm_", addmm_<2, at::cpu::addmm_>);
      aten.impl("baddbmm", addmm<3, at::cpu::baddbmm>).impl("baddbmm_", addmm_<3, at::cpu::baddbmm_>);
    }), true);
  });
}

// For this thread. With no `own`, batch norms are libtorch's again.
char *sconce_route_batch_norms(const void *closure, Normalise own) {
  return guarded([&] {
    normaliser = closure, normalise = own;
    [[maybe_unused]] static const bool once = (replace(c10::DispatchKey::CompositeImplicitAutograd, [](torch::Library &aten) {
      aten.impl("batch_norm", batch_norm).impl("instance_norm", instance_norm);
    }), true);
  });
}

} // extern "C"
