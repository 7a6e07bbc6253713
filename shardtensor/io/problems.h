#pragma once

// Within this folder, an error's text is the rest of a sentence about the file, until `about`
// starts it.

#include <absl/functional/function_ref.h>

#include <string>
#include <vector>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

template <typename... Args>
[[noreturn, gnu::cold]] void fail_io(const absl::FormatSpec<Args...>& format, const Args&... args) {
  fail(ErrorCode::kIo, format, args...);
}

/// As in "cannot be read: " and the text of `errno`.
[[noreturn]] void fail_system(const std::string& what);

/// With what is not printable escaped, and cut short if it is long.
std::string in_quotes(std::string_view text);

/// The first few, in quotes.
std::string some_of(const std::vector<std::string>& names);

/// Starts the errors of `fn` with `subject`, unless that is empty.
void about(const std::string& subject, absl::FunctionRef<void()> fn);

/// As in `load: "a.zarr", member "u",`.
std::string subject_of(const char* operation, const std::string& path,
                       const std::string& member = {});

}  // namespace shardtensor::internal
