#include "examples/series/records.h"

#include <absl/strings/ascii.h>
#include <csv.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string_view>

namespace examples {
namespace {

// A line that starts with "#" is data if that is the name of the first column, or the start of a
// spreadsheet's error value.
bool is_blank_or_comment(std::string_view line, char separator) {
  if (line.find_first_not_of(" \t\x1a") == std::string_view::npos) return true;
  const auto starts = [&](const char* error) { return line.starts_with(error); };
  return line.starts_with('#') &&
         std::ranges::none_of(
             std::array{"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"},
             starts) &&
         (separator == ' ' || line.find(separator) != 1);
}

enum class Quoting : uint8_t {
  kStrict,   ///< Quotes follow RFC 4180, and a quoted cell may span lines.
  kLenient,  ///< A cell may also have stray quotes, as in `5" pipe`.
  kNone,     ///< A quote is an ordinary character.
};

// libcsv's callbacks fill this in.
struct ParsedRecord {
  static void add_cell(void* data, size_t size, void* self) {
    auto& record = *static_cast<ParsedRecord*>(self);
    // libcsv passes null for an empty cell with no quotes, which a run of spaces has many of.
    if (data == nullptr && record.separator == ' ') return;
    std::string& cell = record.cells.emplace_back();
    if (data != nullptr) cell.assign(static_cast<const char*>(data), size);
    absl::StripAsciiWhitespace(&cell);
  }
  static void end(int /*terminator*/, void* self) {
    static_cast<ParsedRecord*>(self)->has_ended = true;
  }

  char separator;
  std::vector<std::string> cells = {};
  size_t bytes = 0;
  bool has_ended = false;
};

// Parses the record at the start of `text`, or returns nothing if `quoting` does not fit it. Only a
// strictly quoted record may span lines, because a stray quote would swallow the rows after it.
std::optional<ParsedRecord> parse_record(std::string_view text, char separator, Quoting quoting) {
  csv_parser parser = {};
  csv_init(&parser, CSV_EMPTY_IS_NULL | (quoting == Quoting::kStrict ? CSV_STRICT : 0));
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> cleanup(&parser, csv_free);
  csv_set_delim(&parser, separator);
  if (quoting == Quoting::kNone) csv_set_quote(&parser, '\0');
  ParsedRecord record = {separator};
  do {
    const size_t length = text.find('\n', record.bytes) + 1 - record.bytes;
    if (csv_parse(&parser, &text[record.bytes], length, ParsedRecord::add_cell, ParsedRecord::end,
                  &record) != length)
      break;
    record.bytes += length;
    if (record.has_ended) return record;
  } while (quoting == Quoting::kStrict && record.bytes < text.size());
  return std::nullopt;
}

}  // namespace

std::vector<Record> split_records(std::string text, char separator) {
  if (separator == ' ') std::ranges::replace(text, '\t', ' ');
  std::vector<Record> records;
  int64_t line = 1;
  for (std::string_view rest = text; !rest.empty();) {
    size_t length = rest.find('\n') + 1;
    if (!is_blank_or_comment(rest.substr(0, length - 1), separator)) {
      std::optional<ParsedRecord> record = parse_record(rest, separator, Quoting::kStrict);
      if (!record) record = parse_record(rest, separator, Quoting::kLenient);
      if (!record) record = parse_record(rest, separator, Quoting::kNone);
      records.push_back({line, std::move(record.value().cells)});
      length = record->bytes;
    }
    line += std::ranges::count(rest.substr(0, length), '\n');
    rest.remove_prefix(length);
  }
  return records;
}

}  // namespace examples
