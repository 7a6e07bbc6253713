#include "shardtensor/io/data/stl.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "shardtensor/io/errors.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

constexpr size_t kStlHeaderBytes = 84;
constexpr size_t kTriangleBytes = 50;

bool is_finite(const Vertex& vertex) {
  return std::ranges::all_of(vertex, [](float value) { return std::isfinite(value); });
}

std::vector<Vertex> parse_binary_stl(std::string_view bytes, size_t triangles) {
  std::vector<Vertex> corners(3 * triangles);
  for (size_t index = 0; index < corners.size(); ++index) {
    // Each triangle starts with its normal, which is skipped.
    std::memcpy(
        &corners[index],
        &bytes[kStlHeaderBytes + index / 3 * kTriangleBytes + (1 + index % 3) * sizeof(Vertex)],
        sizeof(Vertex));
    if (!is_finite(corners[index]))
      fail_io("has a corner that is not finite in triangle %d; export it again", index / 3);
  }
  return corners;
}

std::vector<Vertex> parse_text_stl(const std::string& text) {
  std::vector<Vertex> corners;
  size_t in_loop = 0;
  bool has_ended = false;
  int64_t number = 0;
  for (const absl::string_view line :
       absl::StrSplit(text, text.find('\n') != std::string::npos ? '\n' : '\r')) {
    const std::vector<std::string> words = absl::StrSplit(
        absl::AsciiStrToLower(line), absl::ByAnyChar(" \t\r\x1a"), absl::SkipEmpty());
    const auto refuse = [&](const char* wanted) {
      fail_io("has %s on line %d, and needs %s there", in_quotes(std::string(line.substr(0, 80))),
              number, wanted);
    };
    ++number;
    if (words.empty()) continue;
    has_ended =
        words[0] == "endsolid" || (words[0] == "end" && words.size() > 1 && words[1] == "solid");
    if (words[0] == "vertex") {
      Vertex& vertex = corners.emplace_back();
      for (size_t axis = 0; axis < 3; ++axis) {
        if (words.size() != 4 || !absl::SimpleAtof(words[1 + axis], &vertex[axis]) ||
            !is_finite(vertex))
          refuse("three finite numbers, with decimal points");
      }
      ++in_loop;
    } else if (words[0] == "endloop" || in_loop != 0) {
      if (words[0] != "endloop" || std::exchange(in_loop, 0) != 3)
        refuse("the end of a loop of three vertices");
    } else if (!has_ended && words[0] != "solid" && std::ranges::count(words, "vertex") != 0) {
      refuse("each vertex on a line of its own");
    } else if (!has_ended &&
               std::ranges::count(std::array{"solid", "facet", "outer", "endfacet", "color"},
                                  words[0]) == 0) {
      refuse("a keyword of STL");
    }
  }
  if (!has_ended) fail_io("is truncated: it has no endsolid at its end; export or copy it again");
  return corners;
}

}  // namespace

std::vector<Vertex> parse_stl(std::string_view bytes) {
  uint32_t triangles = 0;
  if (bytes.size() >= kStlHeaderBytes)
    std::memcpy(&triangles, &bytes[kStlHeaderBytes - sizeof triangles], sizeof triangles);
  const size_t needed = kStlHeaderBytes + kTriangleBytes * triangles;
  // A binary file may start with "solid" too.
  if (bytes.size() != needed && bytes.find('\0') == std::string_view::npos)
    return parse_text_stl(std::string(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0)));
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    fail_io("is text in UTF-16; save it as UTF-8");
  if (bytes.size() < needed)
    fail_truncated(absl::StrFormat("a binary STL of %d triangles", triangles),
                   static_cast<int64_t>(needed), std::ssize(bytes));
  if (bytes.size() >= needed + kTriangleBytes)
    fail_io("has room for more than the %d triangles that it counts; export it again", triangles);
  return parse_binary_stl(bytes, triangles);
}

}  // namespace shardtensor::internal
