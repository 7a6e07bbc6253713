#pragma once

// These layers have PyTorch's meanings and initial values, which they draw from the world's
// generator. Parameters are replicated on `mesh`, and an input from another mesh is brought there
// by `to_mesh`.

#include <functional>
#include <vector>

#include "shardtensor/nn/module.h"
#include "shardtensor/ops/convolution.h"

namespace shardtensor::nn {

struct LayerOptions {
  bool bias = true;
  /// The dtype is floating-point or complex.
  DType dtype = DType::kFloat32;
};

/// This is the base of layers that have a "weight" and perhaps a "bias".
class Affine : public Module {
 public:
  /// Each of these is undefined if the layer does not have it.
  const ShardTensor& weight() const { return weight_; }
  const ShardTensor& bias() const { return bias_; }

 protected:
  /// Registers the weight and the bias, either of which may be undefined.
  void register_affine(const ShardTensor& weight, const ShardTensor& bias);
  ShardTensor brought_here(const ShardTensor& x) const {
    return weight_.defined() ? to_mesh(x, weight_.mesh()) : x;
  }
  /// Draws the weight and the bias uniformly, with each real or imaginary part within 1 /
  /// sqrt(fan-in) of 0. The fan-in is the product of the extents other than that of `outputs_dim`.
  void draw_affine(const char* name, const DeviceMesh& mesh, const Shape& shape, int64_t outputs,
                   const LayerOptions& options, int outputs_dim = 0);

 private:
  ShardTensor weight_;
  ShardTensor bias_;
};

/// Maps [..., inputs] to [..., outputs]. A complex weight is not conjugated.
class Linear : public Affine {
 public:
  Linear(const DeviceMesh& mesh, int64_t inputs, int64_t outputs, const LayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;
};

/// This is a `Linear` whose weight is stored as [inputs, outputs], as that of GPT-2's `Conv1D` is.
class TransposedLinear : public Affine {
 public:
  TransposedLinear(const DeviceMesh& mesh, int64_t inputs, int64_t outputs,
                   const LayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;
};

struct FusedLinearOptions {
  bool bias = true;
  DType dtype = DType::kFloat32;
  /// This makes the parts `TransposedLinear`s.
  bool is_transposed = false;
};

/// This layer stands for a `Linear` whose result is split at once, as into queries, keys and
/// values. Each part is a child of its own, named "0", "1" and so on, so that a rank can hold the
/// same heads of each. A safetensors file has them joined, as one "weight" and one "bias".
class FusedLinear : public Module {
 public:
  /// `outputs` has the width of each part.
  FusedLinear(const DeviceMesh& mesh, int64_t inputs, const std::vector<int64_t>& outputs,
              const FusedLinearOptions& options = {});

  using Module::operator();
  /// Returns the parts of the result, in order.
  std::vector<ShardTensor> operator()(const ShardTensor& x);

 protected:
  Value call(const Arguments& arguments) override;
};

/// `kernel` has an extent for each of the 1 to 3 dimensions of space.
class Conv : public Affine {
 public:
  Conv(const DeviceMesh& mesh, int64_t inputs, int64_t outputs, const Shape& kernel,
       ConvOptions geometry = {}, const LayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  ConvOptions geometry_;
};

class ConvTranspose : public Affine {
 public:
  ConvTranspose(const DeviceMesh& mesh, int64_t inputs, int64_t outputs, const Shape& kernel,
                ConvTransposeOptions geometry = {}, const LayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  ConvTransposeOptions geometry_;
};

/// Outside training mode this layer returns its input.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  double p_;
};

/// Wraps a function that has no parameters of its own, as in `Lambda(relu)`.
class Lambda : public Module {
 public:
  explicit Lambda(std::function<ShardTensor(const ShardTensor&)> fn);
  explicit Lambda(ShardTensor (*elementwise)(const ShardTensor&, const ShardTensor& out))
      : Lambda([elementwise](const ShardTensor& x) { return elementwise(x, {}); }) {}

 protected:
  ShardTensor forward(const ShardTensor& x) override { return fn_(x); }

 private:
  std::function<ShardTensor(const ShardTensor&)> fn_;
};

/// Gives its arguments to the first module, and what each returns to the next. They are named "0",
/// "1" and so on, and passed by value or as `std::shared_ptr`s.
class Sequential : public Module {
 public:
  template <typename... Modules>
  explicit Sequential(Modules... modules) {
    (append(std::move(modules)), ...);
  }

  /// Returns the module where it now lives.
  template <typename T>
  auto& append(T module) {
    return register_module(std::to_string(children().size()), std::move(module));
  }

 protected:
  Value call(const Arguments& arguments) override;
};

}  // namespace shardtensor::nn
