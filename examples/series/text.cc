#include "examples/series/text.h"

#include <absl/strings/str_replace.h>
#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "examples/common/errors.h"
#include "examples/series/files.h"

namespace examples {
namespace {

struct Conversion {
  std::string text;
  /// If this is false, `text` ends before the first invalid byte.
  bool is_complete;
};

Conversion convert_text(std::string bytes, const std::string& from, const char* to) {
  iconv_t converter = iconv_open(to, from.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1)
    fail_argument("--encoding is \"%s\"; give a name that iconv --list shows", from);
  // A character takes at least one byte, and at most four in UTF-8.
  std::string text(4 * bytes.size(), '\0');
  char* input = bytes.data();
  char* output = text.data();
  size_t input_left = bytes.size();
  size_t output_left = text.size();
  iconv(converter, &input, &input_left, &output, &output_left);
  iconv_close(converter);
  text.resize(text.size() - output_left);
  return {std::move(text), input_left == 0};
}

}  // namespace

std::string read_text(const std::string& path, const std::optional<std::string>& encoding) {
  Conversion file = {read_file("--data", path), true};
  if (encoding) file = convert_text(std::move(file.text), *encoding, "UTF-8");
  std::string text =
      absl::StrReplaceAll(file.text, {{"\r\r\n", "\n"}, {"\r\n", "\n"}, {"\r", "\n"}});
  if (!file.is_complete) {
    fail_argument("\"%s\": line %d is not valid %s; check --encoding", path,
                  std::ranges::count(text, '\n') + 1, *encoding);
  }
  if (text.find('\0') != std::string::npos) {
    fail_argument(
        "\"%s\" is not text: it has NUL bytes, as workbooks, archives and UTF-16 do; save it as "
        "CSV in UTF-8, or for UTF-16 pass --encoding UTF-16",
        path);
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

std::string valid_utf8(const std::string& text) {
  return convert_text(text, "UTF-8", "UTF-8//IGNORE").text;
}

}  // namespace examples
