#pragma once

// Code in this folder throws errors whose text is the rest of a sentence about a file, as in "is
// empty". A caller then puts the sentence's subject in front with `with_error_subject`.

#include <absl/functional/function_ref.h>

#include <string>
#include <vector>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

template <typename... Args>
[[noreturn, gnu::cold]] void fail_io(const absl::FormatSpec<Args...>& format, const Args&... args) {
  fail(ErrorCode::kIo, format, args...);
}

/// Throws `kIo` with `what`, such as "cannot be read", followed by the text of `errno`.
[[noreturn]] void fail_system(const std::string& what);

/// Returns `text` in quotes, with unprintable bytes escaped, and cut short if it is long.
std::string in_quotes(std::string_view text);

/// Lists the first few names, each in quotes.
std::string quoted_list(const std::vector<std::string>& names);

/// Runs `fn`, and puts `subject` in front of the message of any error that it throws. An empty
/// subject leaves errors as they are.
void with_error_subject(const std::string& subject, absl::FunctionRef<void()> fn);

/// Returns a subject for error messages, as in `load: "a.zarr", member "u",`.
std::string subject_of(const char* operation, const std::string& path,
                       const std::string& member = {});

}  // namespace shardtensor::internal
