#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "shardtensor/base/export.h"
#include "shardtensor/core/map.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/cells.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor {
namespace internal {

SHARDTENSOR_EXPORT void run_stencil(DType dtype, const ShardTensor& out,
                                    std::span<const ShardTensor* const> inputs,
                                    const Kernels& kernels);

}  // namespace internal

/// An `At` gives access to one input of a stencil, relative to the cell being computed.
template <typename T>
class At {
 public:
  SHARDTENSOR_FN explicit At(const internal::NeighborReader<T>& reader) : reader_(reader) {}

  /// Returns the value at the given distance, with one offset per dimension. If the halo does not
  /// have that cell, the `stencil` call throws.
  template <std::integral... Offsets>
  SHARDTENSOR_FN SHARDTENSOR_INLINE T operator()(Offsets... offsets) const {
    static_assert(sizeof...(Offsets) <= kMaxDims, "more offsets than a tensor has dimensions");
    return reader_.read(static_cast<int64_t>(offsets)...);
  }

 private:
  internal::NeighborReader<T> reader_;
};

namespace internal {

template <typename T>
struct ReadAround {
  static constexpr bool kReadsNeighbors = true;

  SHARDTENSOR_FN static At<T> at(const NeighborReader<T>& reader) { return At<T>(reader); }
};

}  // namespace internal

/// `stencil<T>(out, a, b, ..., fn)` sets each element of `out` to `fn` of one `At<T>` per input:
///
///     stencil<double>(next, u, [] SHARDTENSOR_FN(At<double> at) { return at(1, 0) - at(-1, 0); });
///
/// Collective: it exchanges the inputs' halos in one round, while it computes the cells that do not
/// need them. An input without a halo may be read at offset 0 only. All have the dtype `T` and one
/// shape; an input under another spec than `out` is redistributed to it first. `fn` has no side
/// effects. Throws if `out` is `Partial` or shares memory with an input, and on a CUDA mesh unless
/// <shardtensor/cuda.h> lets it run `fn` there. Throws too, leaving `out` unset, if `fn` reads a
/// cell that its input does not have; on a GPU, that error comes from the next call that waits.
template <typename T, typename... Args>
void stencil(const ShardTensor& out, Args&&... inputs_then_fn) {
  internal::with_fields_and_function(
      [&](const auto& inputs, auto& fn) {
        internal::with_kernels<T, internal::ReadAround<T>>(
            fn, std::make_index_sequence<sizeof...(Args) - 1>(),
            [&](const internal::Kernels& kernels) {
              internal::run_stencil(dtype_of<T>(), out, inputs, kernels);
            });
      },
      inputs_then_fn...);
}

}  // namespace shardtensor
