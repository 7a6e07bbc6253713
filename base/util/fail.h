#pragma once

#include <absl/strings/str_format.h>

#include "shardtensor/base/error.h"

namespace shardtensor::internal {

template <typename... Args>
[[noreturn, gnu::cold]] void fail(ErrorCode code, const absl::FormatSpec<Args...>& format,
                                  const Args&... args) {
  throw Error(code, absl::StrFormat(format, args...));
}

template <typename... Args>
[[noreturn, gnu::cold]] void fail_argument(const absl::FormatSpec<Args...>& format,
                                           const Args&... args) {
  fail(ErrorCode::kInvalidArgument, format, args...);
}

}  // namespace shardtensor::internal
