// What LibTorch asks of any device.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

// NOLINTBEGIN(readability-identifier-naming)
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Index = c10::DeviceIndex;
  [[nodiscard]] c10::DeviceType type() const override { return kDevice.type(); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device /*device*/) const override {
    return kDevice;
  }
  [[nodiscard]] c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*is_high_priority*/) const override {
    return getStream(device);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }
  [[nodiscard]] Index deviceCount() const noexcept override { return 1; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, const Index /*index*/,
              const c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
};
// NOLINTEND(readability-identifier-naming)

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pin*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pin*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

/// LibTorch resizes only results that it is about to write, so the values need not stay.
const at::Tensor& refit(const at::Tensor& tensor, at::IntArrayRef size,
                        std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != size) {
    const at::Tensor fresh = tensor.new_empty(size);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, fresh.strides(), 0);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is ATen's
}

at::Tensor as_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor transfer(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) note_wait("a copy");
  if (from.is_cpu()) note_upload();
  run_kernel([source = as_host(from), target = as_host(to)] { target.copy_(source); });
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return transfer(from, refit(to, from.sizes(), {}), false);
}

/// As on CUDA, a host tensor of no dimensions may stand for a number.
void refuse_host_operands(const c10::OperatorHandle& op, const c10::IValue& argument) {
  if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) refuse_host_operands(op, item);
  } else if (argument.isTensor() && argument.toTensor().defined()) {
    TORCH_CHECK(!argument.toTensor().is_cpu() || argument.toTensor().dim() == 0, "The operands of ",
                op.schema().name(), " are on different devices.");
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size()))
    refuse_host_operands(op, argument);
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape))
    note_wait(op.schema().name());
  TORCH_CHECK(!op.schema().name().starts_with("aten::special_"), op.schema().name(),
              " needs NVRTC, which a bare program may not find.");
  run_op(
      [](const c10::OperatorHandle& same, torch::jit::Stack* values) {
        at::native::cpu_fallback(same, values, /*error_on_views=*/true);
      },
      op, stack);
}

const bool kIsRegistered = [] {
  c10::register_privateuse1_backend("stand_in");
  c10::SetAllocator(kDevice.type(), &allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", refit);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

// The reference ops cast their operands themselves.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

}  // namespace cohort::stand_in
