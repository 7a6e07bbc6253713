#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardtensor/base/export.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

// These are collectives on small values in CPU memory. `traffic()` does not count them. Their
// results are in the order of the group's members.

/// A `Shape` in a form that can be sent as plain bytes.
class ShapeRecord {
 public:
  ShapeRecord() = default;
  explicit ShapeRecord(const Shape& shape) : size_(shape.size()) {
    std::ranges::copy(shape, values_.begin());
  }

  Shape shape() const { return std::vector(values_.begin(), values_.begin() + size_); }

  friend bool operator==(const ShapeRecord&, const ShapeRecord&) = default;

 private:
  std::array<int64_t, kMaxDims> values_ = {};
  int64_t size_ = 0;
};

/// Concatenates the members' `record`s, which all have the same length.
SHARDTENSOR_EXPORT std::string gather_records(ProcessGroup& group, const char* operation,
                                              std::string_view record);

template <typename T>
std::vector<T> gather_values(ProcessGroup& group, const char* operation, const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  const std::string bytes =
      gather_records(group, operation, {reinterpret_cast<const char*>(&value), sizeof value});
  std::vector<T> values(group.size());
  std::memcpy(static_cast<void*>(values.data()), bytes.data(), bytes.size());
  return values;
}

/// Returns every member's text. The texts may have any lengths.
SHARDTENSOR_EXPORT std::vector<std::string> gather_texts(ProcessGroup& group, const char* operation,
                                                         std::string_view text);

/// A function that acts as `gather_texts` does, among some ranks and by any means.
using Gather = std::function<std::vector<std::string>(std::string_view text)>;

SHARDTENSOR_EXPORT Gather gather_on(ProcessGroup& group, const char* operation);

/// Returns the exception that is being handled, as an `Error`.
Error current_error();
/// Runs `fn`, and returns what it throws, if anything.
SHARDTENSOR_EXPORT std::optional<Error> error_from(absl::FunctionRef<void()> fn);

/// Returns, on every rank of a world, the error of the lowest rank that has one.
SHARDTENSOR_EXPORT std::optional<Error> first_error(const Gather& gather,
                                                    const std::optional<Error>& own);

/// Runs `fn`. If it throws on any rank, every rank throws the error of the lowest such rank.
void agree(const Gather& gather, absl::FunctionRef<void()> fn);

}  // namespace shardtensor::internal
