#pragma once

#include <cstdint>

#include "shardtensor/base/export.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

// None of these factories communicates. Under `Partial`, the first rank along the axis holds the
// value and the others the reduction's identity.

/// Returns a tensor whose elements are unset.
ShardTensor empty(const ShardSpec& spec, DType dtype = DType::kFloat64);
ShardTensor zeros(const ShardSpec& spec, DType dtype = DType::kFloat64);
ShardTensor ones(const ShardSpec& spec, DType dtype = DType::kFloat64);
/// Returns a tensor filled with `value`. It has the value's own dtype, or else `dtype`; the call
/// throws if that cannot hold the value.
ShardTensor full(const ShardSpec& spec, const Scalar& value);
ShardTensor full(const ShardSpec& spec, const Scalar& value, DType dtype);

/// These return a new tensor with the spec, dtype and halo of `other`. Ghost cells get the value
/// too. No exchange would set those beyond a `Keep()` edge, so `empty_like` copies them.
ShardTensor empty_like(const ShardTensor& other);
ShardTensor zeros_like(const ShardTensor& other);
ShardTensor ones_like(const ShardTensor& other);
ShardTensor full_like(const ShardTensor& other, const Scalar& value);

namespace internal {
/// If this rank holds only an identity of a `Partial` tensor, fills its shard with that and returns
/// true.
SHARDTENSOR_EXPORT bool fill_if_identity(const ShardTensor& tensor);
}  // namespace internal

/// Returns the tensor whose element at each global index is `fn(index)`. A rank computes only its
/// own part, on the CPU.
///
///     auto ramp = from_function<double>(spec, [](const Shape& i) { return i[0] + 0.5 * i[1]; });
template <typename T, typename Fn>
ShardTensor from_function(const ShardSpec& spec, Fn&& fn) {
  ShardTensor tensor = empty(spec, dtype_of<T>());
  const Box box = spec.local_box();
  if (box.empty() || internal::fill_if_identity(tensor)) return tensor;
  const bool is_on_cpu = tensor.device().is_cpu();
  const Tensor values = is_on_cpu ? tensor.local() : Tensor::empty(box.shape, dtype_of<T>());
  T* element = values.elements<T>();
  Shape index = box.offset;
  int dim = 0;
  do {
    *element++ = static_cast<T>(fn(static_cast<const Shape&>(index)));
    for (dim = index.size() - 1; dim >= 0; --dim) {
      if (++index[dim] < box.offset[dim] + box.shape[dim]) break;
      index[dim] = box.offset[dim];
    }
  } while (dim >= 0);
  if (!is_on_cpu) tensor.local().copy_from(values);
  return tensor;
}

}  // namespace shardtensor
