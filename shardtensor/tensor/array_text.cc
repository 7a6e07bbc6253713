#include "shardtensor/tensor/array_text.h"

namespace shardtensor::internal {
namespace {

struct ArrayTextBuilder {
  void add_block(int dim) {
    const bool is_row = dim == shown.size() - 1;
    const int64_t gap = shown[dim] < whole[dim] ? shown[dim] / 2 : -1;
    text += '[';
    for (int64_t index = 0; index < shown[dim] + (gap >= 0 ? 1 : 0); ++index) {
      if (!is_row) {
        if (index > 0) start_line(shown.size() - 1 - dim, dim + 1);
        index == gap ? add_word("...") : add_block(dim + 1);
        continue;
      }
      const std::string& word = index == gap ? "..." : elements[next++];
      if (index > 0) separate_from(word);
      add_word(word);
    }
    text += ']';
  }

  // A line leaves room for the closing bracket of every dimension.
  void separate_from(const std::string& word) {
    if (std::ssize(text) - line_start + 1 + std::ssize(word) + shown.size() <= line_width) {
      text += ' ';
    } else {
      text.erase(text.find_last_not_of(' ') + 1);
      start_line(1, shown.size());
    }
  }

  void start_line(int breaks, int indent) {
    text.append(breaks, '\n');
    line_start = std::ssize(text);
    text.append(indent, ' ');
  }

  void add_word(const std::string& word) { text += word; }

  const std::vector<std::string>& elements;
  const Shape& shown;
  const Shape& whole;
  int line_width;
  std::string text = {};
  int64_t line_start = 0;
  size_t next = 0;
};

}  // namespace

std::string lay_out_array(const std::vector<std::string>& elements, const Shape& shown,
                          const Shape& whole, int line_width) {
  if (elements.empty()) return "[]";
  if (shown.empty()) return elements[0];
  ArrayTextBuilder builder = {elements, shown, whole, line_width};
  builder.add_block(0);
  return std::move(builder.text);
}

}  // namespace shardtensor::internal
