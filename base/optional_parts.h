#pragma once

// A build may leave out any library but MPI and Abseil. For each option SHARDTENSOR_NAME, the
// generated header "shardtensor/build_options.h" defines SHARDTENSOR_WITH_NAME as 0 or 1. Only
// source files include that, so that changing an option rebuilds little.

#include <cstdint>
#include <span>
#include <string_view>

#include "shardtensor/base/export.h"

namespace shardtensor::internal {

enum class OptionalPart : uint8_t {
  kBlosc,
  kBz2,
  kCuda,
  kDlpack,
  kFftw,
  kFftwMpi,
  kGloo,
  kHdf5,
  kHighway,
  kJson,
  kLz4,
  kLzf,
  kNanoflann,
  kNetcdf,
  kNpz,
  kOnednn,
  kOpenblas,
  kOpenmp,
  kXbyak,
  kZarr,
};

struct BuildOption {
  OptionalPart part;
  /// The option's name, such as "SHARDTENSOR_GLOO".
  const char* name;
  bool is_on;
  /// What the part provides, such as "the Gloo backend".
  const char* provides;
};

/// Returns every option of this build.
std::span<const BuildOption> build_options();

/// Returns whether this build includes `part`.
SHARDTENSOR_EXPORT bool has_part(OptionalPart part);

/// Throws `kUnavailable`, with a message that starts with `operation` and names the part's option.
[[noreturn]] SHARDTENSOR_EXPORT void fail_missing_part(std::string_view operation,
                                                       OptionalPart part);

/// Throws as `fail_missing_part` does, unless this build includes `part`.
inline void require_part(std::string_view operation, OptionalPart part) {
  if (!has_part(part)) fail_missing_part(operation, part);
}

}  // namespace shardtensor::internal
