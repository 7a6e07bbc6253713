#pragma once

// Small modules, and ways to compare runs of them.

#include "tests/support/values.h"

namespace shardtensor::test {

inline constexpr nn::LayerOptions kDouble = {.dtype = DType::kFloat64};

ShardSpec whole(const DeviceMesh& mesh, const Shape& shape);
DeviceMesh mesh_of_rank(const World& world, int rank);

/// Values from -1 to 1, the same on every rank.
Tensor wavy(const Shape& shape, int seed);
ShardTensor replicated(const Tensor& tensor, const DeviceMesh& mesh);

/// On every rank of the world, from any mesh. Real parts come before imaginary ones.
Values everywhere(const ShardTensor& x);

/// A module from a function, which registers what it likes.
class Custom : public nn::Module {
 public:
  using Module::register_buffer;
  using Module::register_module;
  using Module::register_parameter;

  std::function<nn::Value(const nn::Arguments&)> fn;

 protected:
  nn::Value call(const nn::Arguments& arguments) override { return fn(arguments); }
};

/// All of a module's tensors, and then the gradients that it has.
Values snapshot(const nn::Module& module);

void record_near(const Values& got, const Values& expected, double tolerance, const char* file,
                 int line);

}  // namespace shardtensor::test

#define EXPECT_NEAR(got, ...) \
  ::shardtensor::test::record_near(got, __VA_ARGS__, 1e-11, __FILE__, __LINE__)
