#include "shardtensor/tensor/dlpack.h"

#include <memory>
#include <vector>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_DLPACK

#include <dlpack/dlpack.h>

namespace shardtensor {
namespace {

using internal::fail_argument;
using internal::Kind;

// This is kDLBool, which headers before DLPack 0.8 lack.
constexpr uint8_t kBoolCode = 6;

uint8_t code_of(DType dtype) {
  switch (internal::kind_of(dtype)) {
    case Kind::kBool:
      return kBoolCode;
    case Kind::kSigned:
      return kDLInt;
    case Kind::kUnsigned:
      return kDLUInt;
    case Kind::kFloat:
      return dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat;
    case Kind::kComplex:
      break;
  }
  return kDLComplex;
}

DType dtype_for(DLDataType type) {
  for (int index = 0; index < internal::kDTypeCount && type.lanes == 1; ++index) {
    const auto dtype = static_cast<DType>(index);
    if (code_of(dtype) == type.code && 8 * item_size(dtype) == type.bits) return dtype;
  }
  fail_argument(
      "from_dlpack: no dtype has type code %d with %d bits and %d lanes; convert the tensor before "
      "exporting it",
      type.code, type.bits, type.lanes);
}

struct Export {
  Tensor tensor;
  Shape shape = tensor.shape();
  Shape strides = tensor.strides();
  DLManagedTensor managed = {};
};

// An import owns the other library's tensor. `managed` is set only once the import can no longer
// fail, so that a failure does not call the deleter.
struct Import {
  Import() = default;
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  ~Import() {
    if (managed != nullptr && managed->deleter != nullptr) managed->deleter(managed);
  }

  DLManagedTensor* managed = nullptr;
};

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  if (!tensor.defined())
    fail_argument("to_dlpack: the tensor is undefined; assign one to it first");
  tensor.storage().expose();
  auto* held = new Export{tensor};
  const auto bits = static_cast<uint8_t>(8 * item_size(tensor.dtype()));
  held->managed = {
      .dl_tensor = {.data = tensor.raw_data(),
                    .device = {tensor.device().is_cpu() ? kDLCPU : kDLCUDA, tensor.device().index},
                    .ndim = tensor.ndim(),
                    .dtype = {code_of(tensor.dtype()), bits, 1},
                    .shape = held->shape.begin(),
                    .strides = held->strides.begin(),
                    .byte_offset = 0},
      .manager_ctx = held,
      .deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); }};
  return &held->managed;
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) fail_argument("from_dlpack: got a null pointer; pass a tensor");
  const DLTensor& source = managed->dl_tensor;
  const DLDeviceType type = source.device.device_type;
  const bool is_on_gpu = type == kDLCUDA || type == kDLCUDAManaged;
  if (!is_on_gpu && type != kDLCPU && type != kDLCUDAHost) {
    fail_argument(
        "from_dlpack: the tensor is on a device of type %d; move it to the CPU or a CUDA GPU first",
        static_cast<int>(type));
  }
  if (source.ndim < 0 || source.ndim > kMaxDims || (source.ndim > 0 && source.shape == nullptr)) {
    fail_argument("from_dlpack: the tensor has %d dimensions%s; pass one with 0 to %d", source.ndim,
                  source.shape == nullptr ? " and no shape" : "", kMaxDims);
  }
  const auto values = [&](const int64_t* first) {
    return first == nullptr ? Shape() : Shape(std::vector(first, first + source.ndim));
  };
  std::byte* data =
      source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset;
  const auto owner = std::make_shared<Import>();
  Tensor tensor = Tensor::over(
      "from_dlpack", data, dtype_for(source.dtype), values(source.shape), values(source.strides),
      is_on_gpu ? Device::cuda(source.device.device_id) : Device::cpu(), owner);
  owner->managed = managed;
  return tensor;
}

}  // namespace shardtensor

#else

namespace shardtensor {

DLManagedTensor* to_dlpack(const Tensor& /*tensor*/) {
  internal::fail_missing_part("to_dlpack", internal::OptionalPart::kDlpack);
}

Tensor from_dlpack(DLManagedTensor* /*managed*/) {
  internal::fail_missing_part("from_dlpack", internal::OptionalPart::kDlpack);
}

}  // namespace shardtensor

#endif
