#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace shardtensor::internal {

/// A dimension that some mesh axes could start to shard.
struct DimCandidate {
  int id;  ///< The caller's number for the dimension.
  int64_t extent;
  int64_t pieces;  ///< How many pieces other axes cut it into already.

  int64_t piece_length() const { return extent / pieces; }
};

/// Returns the `id` of the candidate that is best to cut among `ranks` ranks.
///
/// That is the first one that is still whole and gives nearly equal parts, or else the first with
/// the longest pieces. A candidate with fewer than two indices is never chosen.
std::optional<int> choose_dim_to_shard(std::span<const DimCandidate> candidates, int64_t ranks);

}  // namespace shardtensor::internal
