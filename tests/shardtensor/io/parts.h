#pragma once

#include "shardtensor/base/optional_parts.h"
#include "tests/support/job.h"

namespace shardtensor::test {

using internal::OptionalPart;

/// Returns whether this build leaves `part` out, and if so marks the current case as skipped.
inline bool skips_without(OptionalPart part) {
  if (internal::has_part(part)) return false;
  skip("this build leaves out a file format that it needs");
  return true;
}

}  // namespace shardtensor::test
