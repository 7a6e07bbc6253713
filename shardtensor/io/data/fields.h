#pragma once

// A field is an array of a sample. It is read only once it is known which part a rank needs.

#include <functional>
#include <memory>
#include <vector>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

using Field = std::shared_ptr<const StoreNode>;

/// A window has `count` rows: `start`, `start + 1` and so on, modulo `length`.
struct RowWindow {
  int64_t start;
  int64_t count;
  int64_t length;
};

/// Generates the random numbers of one sample in one epoch.
class SampleRng {
 public:
  SampleRng(uint64_t seed, int64_t epoch, int64_t index)
      : hash_(Hash().add(seed).add(epoch).add(index)) {}

  int64_t below(int64_t bound) {
    return static_cast<int64_t>(hash_.add(1).value() % static_cast<uint64_t>(bound));
  }
  /// Draws a window of `count` rows, in which every row is equally likely to be. A window of all
  /// rows starts at 0.
  RowWindow window(int64_t count, int64_t length);

 private:
  Hash hash_;
};

/// Returns a field that reads from `tensor`, which has to be on the CPU.
Field field_of(const Tensor& tensor);
/// Returns entry `index` along the dimension `dim` of `stack`, without that dimension.
Field sample_of_stack(const Field& stack, int dim, int64_t index);
/// Returns the rows of `field` that `window` selects.
Field rows_of(const Field& field, const RowWindow& window);
/// Returns the listed rows of `field`. The list has to be in ascending order.
Field rows_of(const Field& field, const std::shared_ptr<const std::vector<int64_t>>& rows);

/// Returns a field with the shape, dtype and chunks of `field`, whose reads call `read`.
Field with_read(const Field& field, std::function<void(const Box&, const Region&)> read);

Tensor read_whole(const StoreNode& field);

}  // namespace shardtensor::internal
