#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace shardtensor {

/// Says where sharded dimensions are cut.
///
/// The default is DTensor's. Each axis, from the leftmost, cuts what it is given into pieces of
/// ceil(length / ranks), so the last pieces may be short or empty.
class Cuts {
 public:
  Cuts() = default;

  /// Takes, for each dimension, the lengths of its pieces, or no lengths for the default. `{{1, 4,
  /// 0, 5}, {}}` gives four ranks 1, 4, 0 and 5 rows. If several axes shard one dimension, it has
  /// as many pieces as they have ranks together, in row-major order of their coordinates.
  Cuts(std::initializer_list<std::vector<int64_t>> lengths) : lengths_(lengths) {}
  // NOLINTNEXTLINE(google-explicit-constructor): a vector serves wherever braces do.
  Cuts(std::vector<std::vector<int64_t>> lengths) : lengths_(std::move(lengths)) {}

  /// Returns cuts whose pieces differ in length by at most one, with the longer pieces first.
  static Cuts balanced() {
    Cuts cuts;
    cuts.is_balanced_ = true;
    return cuts;
  }

  bool is_balanced() const { return is_balanced_; }
  const std::vector<std::vector<int64_t>>& lengths() const { return lengths_; }

 private:
  std::vector<std::vector<int64_t>> lengths_;
  bool is_balanced_ = false;
};

}  // namespace shardtensor
