#pragma once

// Plain single-process code that expected values come from. It shares no logic with the library.

#include <shardtensor/shardtensor.h>

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

namespace shardtensor::test {

using Index = std::vector<int64_t>;

/// Calls `fn` on each global index of `box`, in row-major order.
void for_each_index(const Box& box, const std::function<void(const Index&)>& fn);

/// The row-major position of `index` in `shape`.
int64_t position_of(const Index& index, const Shape& shape);

/// 0, 1, 2 and so on, as float32.
Tensor arange(const Shape& shape);

std::vector<DType> all_dtypes();

int64_t apply_op(ReduceOp op, int64_t a, int64_t b);

/// A tensor of small whole numbers. A complex one has the imaginary part `imaginary * value`.
Tensor tensor_of(const std::vector<int64_t>& values, const Shape& shape, DType dtype,
                 bool is_column_major = false, int imaginary = 0);

/// The inverse of `tensor_of`, by the tensor's own strides. Odd imaginary parts read as -1, and
/// values beyond 1,000 either way as that.
std::vector<int64_t> values_of(const Tensor& tensor, int imaginary = 0);

/// The same draws for the same seed, on every rank.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// From `low` to `high`, both included.
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool chance(int percent) { return between(1, 100) <= percent; }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

/// A grid of ranks with its placements and piece lengths, from which boxes follow by plain sums.
struct Arrangement {
  Shape grid;
  std::vector<int> ranks;
  Shape shape;
  std::vector<Placement> placements;
  std::vector<std::vector<int64_t>> lengths;

  /// 1 to 3 axes over some or all of the world, in order or shuffled.
  static Arrangement random_mesh(Random& random, int world_size);
  /// Sets the rest, with uneven and empty pieces.
  void place_at_random(Random& random, const Shape& tensor_shape, bool allows_partial);

  /// -1 for a rank outside.
  int index_of(int rank) const;
  Index coordinate_at(int index) const;
  Box box_at(int index) const;

  DeviceMesh mesh(const World& world, Backend backend) const;
  ShardSpec spec(const DeviceMesh& mesh) const {
    return ShardSpec(mesh, shape, placements, lengths);
  }
};

}  // namespace shardtensor::test
