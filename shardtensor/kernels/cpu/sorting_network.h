#pragma once

#include "shardtensor/kernels/portable/ordering.h"

namespace shardtensor::internal::cpu {

/// Runs the pass `kSort` for short lines from `begin` on, several at a time. Returns the first line
/// that it has left, which is `begin` if the lines are long, and otherwise at or shortly before
/// `end`.
int64_t sort_short_lines(const CompactArgs<Ordering>& args, int64_t begin, int64_t end);

}  // namespace shardtensor::internal::cpu
