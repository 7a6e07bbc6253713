#pragma once

#include "shardtensor/kernels/portable/ordering.h"

namespace shardtensor::internal::cpu {

/// Runs the pass `kSort` for the lines from `begin` up to `end`, on the calling thread.
void sort_line_range(const CompactArgs<Ordering>& args, int64_t begin, int64_t end);

}  // namespace shardtensor::internal::cpu
