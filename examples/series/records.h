#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace examples {

/// As UTF-8, without what is invalid in `encoding`.
std::string recoded(std::string_view bytes, const char* encoding);

/// A text file, without its byte-order mark, and with "\n" for each line end.
std::string read_text(const std::string& path);

struct Record {
  int64_t line;
  /// Without their quotes, and the space around them.
  std::vector<std::string> cells;
};

/// Leaves out blank lines, and those that start with "#". The separator ' ' stands for any run of
/// spaces and tabs. A quote that is never closed is an ordinary character.
std::vector<Record> split_records(std::string_view text, char separator);

}  // namespace examples
