#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <tuple>
#include <utility>

#include "shardtensor/base/export.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/cells.h"

namespace shardtensor {
namespace internal {

SHARDTENSOR_EXPORT void run_map(DType dtype, const ShardTensor& out,
                                std::span<const ShardTensor* const> inputs, const Kernels& kernels);

template <typename T>
struct ReadValue {
  static constexpr bool kReadsNeighbors = false;

  SHARDTENSOR_FN static T at(const NeighborReader<T>& reader) { return *reader.cell; }
};

/// Splits `fields..., fn` and calls `body(pointers to the fields, fn)`.
template <typename Body, typename... Args>
void with_fields_and_function(Body body, Args&... args) {
  static_assert(sizeof...(Args) >= 1, "the last argument is the function to apply");
  const auto all = std::tie(args...);
  [&]<size_t... kInputs>(std::index_sequence<kInputs...> /*inputs*/) {
    const std::array<const ShardTensor*, sizeof...(kInputs)> inputs = {&std::get<kInputs>(all)...};
    body(inputs, std::get<sizeof...(kInputs)>(all));
  }(std::make_index_sequence<sizeof...(Args) - 1>());
}

}  // namespace internal

/// `map<T>(out, a, b, ..., fn)` sets each element of `out` to `fn` of those of the inputs, in one
/// pass with `fn` inlined:
///
///     map<double>(y, x, y, [=] SHARDTENSOR_FN(double xi, double yi) { return a * xi + yi; });
///
/// All have the dtype `T` and one shape, and `out`, which is not `Partial`, may be an input. `fn`
/// has no side effects. An input under another spec than `out` is redistributed to it first, which
/// is collective; otherwise nothing is sent. On a CUDA mesh it throws unless <shardtensor/cuda.h>
/// lets it run `fn` there.
template <typename T, typename... Args>
void map(const ShardTensor& out, Args&&... inputs_then_fn) {
  internal::with_fields_and_function(
      [&](const auto& inputs, auto& fn) {
        internal::with_kernels<T, internal::ReadValue<T>>(
            fn, std::make_index_sequence<sizeof...(Args) - 1>(),
            [&](const internal::Kernels& kernels) {
              internal::run_map(dtype_of<T>(), out, inputs, kernels);
            });
      },
      inputs_then_fn...);
}

}  // namespace shardtensor
