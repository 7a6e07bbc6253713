#pragma once

#include <absl/strings/str_format.h>

#include "shardtensor/base/error.h"

namespace examples {

/// Throws an `Error` with the code `kInvalidArgument` and a message in the style of `printf`.
template <typename... Args>
[[noreturn]] void fail_argument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  throw shardtensor::Error(shardtensor::ErrorCode::kInvalidArgument,
                           absl::StrFormat(format, args...));
}

}  // namespace examples
