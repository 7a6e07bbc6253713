#pragma once

#include <cstdint>

#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// This struct describes work on a sparse block and two dense, row-major matrices of one `width`.
///
/// The block's rows are stored in any order, and a row's position in that order is its *slot*.
/// Consecutive rows of one length make up a *run*, whose entries lie together as sparse_item.h
/// describes. That header also lists the dtypes.
struct SparseWork {
  enum class Mode : uint8_t {
    kMultiply,     ///< Each stored row of `kByRow` is set to the block's row times `kByColumn`.
    kMultiplyAdd,  ///< That product is added to the row instead.
    /// Each entry's value is set to its row of `kByRow` times its row of `kByColumn`.
    kSample,
  };
  /// `kRuns` has one more `Run` than there are runs, which marks their end. `kRows` has the row of
  /// each slot, and `kColumns` the column of each entry. If `kPlaces` is given, it says where each
  /// entry's value is in `kValues`. All three are int32.
  enum Array : uint8_t { kValues, kByRow, kByColumn, kRuns, kRows, kColumns, kPlaces };

  struct Run {
    int32_t first_slot;
    int32_t first_entry;
    int32_t length;
  };

  Mode mode;
  int64_t runs;
  int64_t width;
};

}  // namespace shardtensor::internal
