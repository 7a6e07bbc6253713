#include "shardtensor/io/json.h"

#include "shardtensor/io/problems.h"

namespace shardtensor::internal {

Json parse_object(std::string_view text, const std::string& name) {
  // Copying, comparing and printing recurse.
  constexpr int kDeepest = 64;
  std::string strict;
  int depth = 0;
  bool is_in_text = false;
  while (!text.empty()) {
    size_t length = is_in_text && text[0] == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!is_in_text && text.starts_with(word)) length = word.size();
    }
    is_in_text ^= text[0] == '"';
    if (!is_in_text)
      depth += text[0] == '[' || text[0] == '{' ? 1 : text[0] == ']' || text[0] == '}' ? -1 : 0;
    if (depth > kDeepest) fail_io("has JSON more than %d deep in %s; flatten it", kDeepest, name);
    const char* quote = length > 2 ? "\"" : "";
    strict.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  try {
    Json value = Json::parse(strict);
    if (!value.is_object()) fail_io("has no JSON object in %s; write it again", name);
    return value;
  } catch (const Json::exception& error) {
    fail_io("has damaged JSON in %s (%s); write or copy it again", name, in_quotes(error.what()));
  }
}

std::string text_of(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardtensor::internal
