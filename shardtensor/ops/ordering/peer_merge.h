#pragma once

#include "shardtensor/kernels/ordering.h"
#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// Merges each line of `own`, which is sorted, with the same line of the other `peers`. Peer p gets
/// the places from `cuts[p]` up to `cuts[p + 1]` of the merged lines, and each word travels once.
/// Among equal keys, earlier peers come first.
///
/// Collective over the mesh, whose members all pass the same `most_lines`: the most lines that any
/// of them has. The words stand for values of `dtype`, and travel as such.
SortLines merge_among_peers(const Peers& peers, SortLines own, DType dtype, const KeyOrder& order,
                            const Starts& cuts, int64_t most_lines);

}  // namespace shardtensor::internal
