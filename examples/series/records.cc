#include "examples/series/records.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <iconv.h>

#include <algorithm>
#include <array>

#include "examples/common/errors.h"
#include "examples/series/files.h"

namespace examples {

namespace st = shardtensor;

namespace {

// A first column may be named "#", and a first cell may be a spreadsheet's error.
bool is_blank_or_comment(std::string_view line, char separator) {
  if (line.find_first_not_of(" \t\x1a") == std::string_view::npos) return true;
  const auto starts = [&](const char* error) { return line.starts_with(error); };
  return line.starts_with('#') &&
         std::ranges::none_of(
             std::array{"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"},
             starts) &&
         (separator == ' ' || line.find(separator) != 1);
}

// The quote that ends the cell that starts with one at `open`, if there is such.
size_t closing_quote(std::string_view text, size_t open, char separator) {
  size_t quote = text.find('"', open + 1);
  while (quote != std::string_view::npos && text.substr(quote).starts_with("\"\""))
    quote = text.find('"', quote + 2);
  if (quote == std::string_view::npos || quote + 1 == text.size()) return quote;
  const char next = text[quote + 1];
  return next == separator || absl::ascii_isspace(next) ? quote : std::string_view::npos;
}

}  // namespace

std::string recoded(std::string_view bytes, const char* encoding) {
  std::string input(bytes);
  std::string output(2 * input.size(), '\0');
  std::array next = {input.data(), output.data()};
  std::array left = {input.size(), output.size()};
  iconv_t converter = iconv_open("UTF-8//IGNORE", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1)
    fail_argument("iconv lacks %s; install it", encoding);
  // It may stop at what it drops.
  for (size_t before = 0; before != left[0] && left[0] != 0;) {
    before = left[0];
    iconv(converter, &next[0], &left[0], &next[1], &left[1]);
  }
  iconv_close(converter);
  output.resize(output.size() - left[1]);
  return output;
}

std::string read_text(const std::string& path) {
  std::string text = read_file("--data", path);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = recoded(text, "UTF-16");
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) {
    fail_argument(
        "\"%s\" is not text: it has NUL bytes, as workbooks and archives do; save it as CSV in "
        "UTF-8",
        path);
  }
  return absl::StrReplaceAll(text, {{"\r\r\n", "\n"}, {"\r\n", "\n"}, {"\r", "\n"}});
}

std::vector<Record> split_records(std::string_view text, char separator) {
  const std::string ends = separator == ' ' ? " \t\n" : std::string{separator, '\n'};
  const char* padding = separator == '\t' ? " " : " \t";
  const auto skip_padding = [&](size_t from) {
    return std::min(text.find_first_not_of(padding, from), text.size());
  };
  std::vector<Record> records;
  int64_t line = 1;
  for (size_t at = 0; at < text.size(); ++at, ++line) {
    const size_t line_end = std::min(text.find('\n', at), text.size());
    if (is_blank_or_comment(text.substr(at, line_end - at), separator)) {
      at = line_end;
      continue;
    }
    Record& record = records.emplace_back(Record{line, {}});
    for (;; ++at) {
      at = skip_padding(at);
      std::string cell;
      const size_t close = text.substr(at).starts_with('"') ? closing_quote(text, at, separator)
                                                            : std::string_view::npos;
      if (close != std::string_view::npos) {
        cell =
            absl::StrReplaceAll(std::string(text.substr(at + 1, close - at - 1)), {{"\"\"", "\""}});
        line += std::ranges::count(cell, '\n');
        at = close + 1;
      }
      const size_t end = std::min(text.find_first_of(ends, at), text.size());
      cell += text.substr(at, end - at);
      absl::StripAsciiWhitespace(&cell);
      record.cells.push_back(std::move(cell));
      at = separator == ' ' ? skip_padding(end) : end;
      if (at == text.size() || text[at] == '\n') break;
      if (separator == ' ') --at;
    }
  }
  return records;
}

}  // namespace examples
