#pragma once

#include "shardtensor/base/export.h"
#include "shardtensor/base/strided/region.h"
#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal {

/// Converts between regions of one shape that do not overlap. Integers wrap. A floating-point value
/// rounds once, or truncates and saturates if it becomes an integer, with NaN as 0. Imaginary parts
/// are dropped.
SHARDTENSOR_EXPORT void cast(const Region& to, const Region& from);

/// A converter does what `cast` does, for one tile on the CPU.
class Converter {
 public:
  Converter(DType to, DType from);
  void operator()(const Tile& tile) const;

 private:
  void (*first_)(const Tile&) = nullptr;
  void (*second_)(const Tile&) = nullptr;
  int64_t wide_bytes_;
};

}  // namespace shardtensor::internal
