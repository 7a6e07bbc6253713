#include "shardtensor/io/errors.h"

#include <absl/strings/escaping.h>

#include <cerrno>
#include <system_error>

namespace shardtensor::internal {

void fail_system(const std::string& what) {
  fail_io("%s: %s", what, std::generic_category().message(errno));
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kMaxLength = 300;
  return '"' + absl::Utf8SafeCEscape(std::string(text.substr(0, kMaxLength))) +
         (text.size() > kMaxLength ? "...\"" : "\"");
}

std::string quoted_list(const std::vector<std::string>& names) {
  constexpr size_t kMaxShown = 20;
  std::string text = names.empty() ? "none" : "";
  for (size_t index = 0; index < std::min(names.size(), kMaxShown); ++index)
    text += (index > 0 ? ", " : "") + in_quotes(names[index]);
  return text + (names.size() > kMaxShown ? " and more" : "");
}

void with_error_subject(const std::string& subject, absl::FunctionRef<void()> fn) {
  if (subject.empty()) return fn();
  try {
    fn();
  } catch (const Error& error) {
    fail(error.code(), "%s %s%s", subject,
         error.code() == ErrorCode::kOutOfMemory ? "does not fit in memory: " : "", error.what());
  } catch (const std::exception& error) {
    fail_io("%s cannot be used: %s", subject, error.what());
  }
}

std::string subject_of(const char* operation, const std::string& path, const std::string& member) {
  return absl::StrFormat("%s: %s%s", operation, in_quotes(path),
                         member.empty() ? "" : ", member " + in_quotes(member) + ",");
}

}  // namespace shardtensor::internal
