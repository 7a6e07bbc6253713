#pragma once

// Arrays for plain reference loops. Their numbers record the arithmetic done on them, so the loops
// give gradients too.

#include <functional>
#include <vector>

#include "tests/support/reference.h"

namespace shardtensor::test {

struct Real {
  Real(double constant = 0) : value(constant) {}  // NOLINT(google-explicit-constructor)

  double value;
  /// Its step on this thread's record. Step 0 stands for all constants.
  int step = 0;
};

Real operator+(const Real& a, const Real& b);
Real operator-(const Real& a, const Real& b);
Real operator*(const Real& a, const Real& b);
Real operator/(const Real& a, const Real& b);
inline void operator+=(Real& a, const Real& b) { a = a + b; }
Real exp(const Real& x);
Real sqrt(const Real& x);

struct Array {
  explicit Array(const Shape& its_shape) : shape(its_shape), values(shape.numel()) {}

  Real& operator[](const Index& index) { return values[position_of(index, shape)]; }
  const Real& operator[](const Index& index) const { return values[position_of(index, shape)]; }

  Shape shape;
  std::vector<Real> values;
};

inline void for_each_index(const Shape& shape, const std::function<void(const Index&)>& fn) {
  for_each_index(Box{Shape::filled(shape.size(), 0), shape}, fn);
}

using Tensors = std::vector<ShardTensor>;
using Arrays = std::vector<Array>;

/// An operator, and the loops that it has to match.
struct Trial {
  std::function<ShardTensor(const Tensors&)> ours;
  std::function<Array(const Arrays&)> plain;
  /// With few distinct values, so that maxima tie.
  bool is_coarse = false;
};

/// Compares results and all gradients, for seeded inputs under the `specs`, in float32 or float64.
void expect_match(const Trial& trial, const std::vector<ShardSpec>& specs, DType dtype,
                  Random& random);

/// Some meshes over a world, in any order of ranks and with some ranks left out, and random layouts
/// on them.
class Sweep {
 public:
  Sweep(const World& world, uint64_t seed);

  /// Calls `fn` so many times, or SHARDTENSOR_TEST_EFFORT times that, with another mesh now and
  /// then.
  void repeat(int trials, const std::function<void()>& fn);

  const DeviceMesh& mesh() const { return *mesh_; }
  /// With uneven and empty pieces.
  ShardSpec spec(const Shape& shape);
  /// Under random specs, in either dtype, and in tiles of a random size.
  void expect_match(const Trial& trial, const std::vector<Shape>& shapes);

  Random random;

 private:
  World world_;
  Arrangement side_;
  std::optional<DeviceMesh> mesh_;
};

}  // namespace shardtensor::test
