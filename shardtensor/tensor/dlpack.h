#pragma once

#include "shardtensor/tensor/tensor.h"

namespace shardtensor {

/// Hands `tensor` to another library without copying it. Unless the elements are borrowed, they
/// live until that library calls the result's `deleter`, which it may do on any thread.
[[nodiscard]] DLManagedTensor* to_dlpack(const Tensor& tensor);

/// Takes over another library's tensor without copying it, and calls its `deleter` when the last
/// tensor that shares the elements has gone. If this throws, `managed` is still the caller's.
Tensor from_dlpack(DLManagedTensor* managed);

}  // namespace shardtensor
