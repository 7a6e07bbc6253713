#pragma once

// Arrays that are read only once it is known which part a rank needs.

#include <functional>
#include <memory>
#include <vector>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

using Field = std::shared_ptr<const Stored>;

/// Rows `start`, `start + 1` and so on, modulo `length`.
struct RowWindow {
  int64_t start;
  int64_t count;
  int64_t length;
};

/// One sample's random numbers.
class Draws {
 public:
  Draws(uint64_t seed, int64_t epoch, int64_t index)
      : hash_(Hash().add(seed).add(epoch).add(index)) {}

  int64_t below(int64_t bound) {
    return static_cast<int64_t>(hash_.add(1).value() % static_cast<uint64_t>(bound));
  }
  /// Every row is as likely to be in it. A window of all rows starts at 0.
  RowWindow window(int64_t count, int64_t length);

 private:
  Hash hash_;
};

/// On the CPU.
Field field_of(const Tensor& tensor);
/// Without dimension 0.
Field layer_of(const Field& stack, int64_t index);
Field rows_of(const Field& field, const RowWindow& window);
/// `rows` rise.
Field rows_of(const Field& field, const std::shared_ptr<const std::vector<int64_t>>& rows);

/// Calls `after` once any part of `field` has been read.
Field followed_by(const Field& field, std::function<void()> after);

Tensor read_whole(const Stored& field);

}  // namespace shardtensor::internal
