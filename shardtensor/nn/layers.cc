#include "shardtensor/nn/layers.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/nn/parallel/replica_group.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

// Checks the sizes, and returns [first, second / groups, kernel...].
Shape filter_shape(const char* name, int64_t first, int64_t second, const Shape& kernel,
                   int64_t groups) {
  if (kernel.empty() || kernel.size() > 3)
    fail_argument("%s: the kernel %s has to have 1 to 3 extents", name, to_string(kernel));
  if (groups < 1 || first % groups != 0 || second % groups != 0)
    fail_argument("%s: %d and %d channels are not both divisible by %d groups", name, first, second,
                  groups);
  Shape shape = {first, second / groups};
  for (const int64_t extent : kernel) shape.push_back(extent);
  return shape;
}

}  // namespace

void Affine::register_affine(const ShardTensor& weight, const ShardTensor& bias) {
  if (weight.defined()) weight_ = register_parameter("weight", weight);
  if (bias.defined()) bias_ = register_parameter("bias", bias);
}

void Affine::draw_affine(const char* name, const DeviceMesh& mesh, const Shape& shape,
                         int64_t outputs, const LayerOptions& options, int outputs_dim) {
  if (std::ranges::min(shape) < 1 || !is_inexact(options.dtype)) {
    fail_argument(
        "%s: its weight would be %s of shape %s; give sizes of at least 1, and a floating-point or "
        "complex dtype",
        name, to_string(options.dtype), to_string(shape));
  }
  check_shape(name, shape);
  const double bound = 1 / std::sqrt(shape.numel() / shape[outputs_dim]);
  const auto drawn = [&](const Shape& extents) {
    const auto part = [&] {
      return uniform(spec_for_new_parameter(replicated_spec(mesh, extents)),
                     {-bound, bound, real_dtype(options.dtype)});
    };
    const ShardTensor real_part = part();
    return is_complex(options.dtype) ? complex(real_part, part()) : real_part;
  };
  const ShardTensor weight = drawn(shape);
  register_affine(weight, options.bias ? drawn({outputs}) : ShardTensor());
}

Linear::Linear(const DeviceMesh& mesh, int64_t inputs, int64_t outputs,
               const LayerOptions& options) {
  draw_affine("Linear", mesh, {outputs, inputs}, outputs, options);
}

ShardTensor Linear::forward(const ShardTensor& x) {
  return linear(brought_here(x), weight(), bias());
}

TransposedLinear::TransposedLinear(const DeviceMesh& mesh, int64_t inputs, int64_t outputs,
                                   const LayerOptions& options) {
  draw_affine("TransposedLinear", mesh, {inputs, outputs}, outputs, options, /*outputs_dim=*/1);
}

ShardTensor TransposedLinear::forward(const ShardTensor& x) {
  if (x.ndim() == 0 || x.shape()[x.ndim() - 1] != weight().shape()[0])
    fail_argument("TransposedLinear: got %s; pass [..., %d]", to_string(x), weight().shape()[0]);
  return linear(brought_here(x), transpose(weight()), bias());
}

FusedLinear::FusedLinear(const DeviceMesh& mesh, int64_t inputs,
                         const std::vector<int64_t>& outputs, const FusedLinearOptions& options) {
  if (outputs.empty()) fail_argument("FusedLinear: it has no parts; list the width of each");
  const LayerOptions layer = {options.bias, options.dtype};
  for (const int64_t width : outputs) {
    const std::string name = std::to_string(children().size());
    if (options.is_transposed) {
      register_module(name, TransposedLinear(mesh, inputs, width, layer));
    } else {
      register_module(name, Linear(mesh, inputs, width, layer));
    }
  }
}

std::vector<ShardTensor> FusedLinear::operator()(const ShardTensor& x) {
  const Value outputs = (*this)({.positional = {x}});
  std::vector<ShardTensor> parts;
  parts.reserve(outputs.list().size());
  for (const Value& part : outputs.list()) parts.push_back(part.tensor());
  return parts;
}

Value FusedLinear::call(const Arguments& arguments) {
  List parts;
  parts.reserve(children().size());
  for (const auto& [name, child] : children()) parts.push_back((*child)(arguments));
  return parts;
}

Conv::Conv(const DeviceMesh& mesh, int64_t inputs, int64_t outputs, const Shape& kernel,
           ConvOptions geometry, const LayerOptions& options)
    : geometry_(std::move(geometry)) {
  draw_affine("Conv", mesh, filter_shape("Conv", outputs, inputs, kernel, geometry_.groups),
              outputs, options);
}

ShardTensor Conv::forward(const ShardTensor& x) {
  return conv(brought_here(x), weight(), bias(), geometry_);
}

ConvTranspose::ConvTranspose(const DeviceMesh& mesh, int64_t inputs, int64_t outputs,
                             const Shape& kernel, ConvTransposeOptions geometry,
                             const LayerOptions& options)
    : geometry_(std::move(geometry)) {
  draw_affine("ConvTranspose", mesh,
              filter_shape("ConvTranspose", inputs, outputs, kernel, geometry_.groups), outputs,
              options);
}

ShardTensor ConvTranspose::forward(const ShardTensor& x) {
  return conv_transpose(brought_here(x), weight(), bias(), geometry_);
}

Dropout::Dropout(double p) : p_(p) {
  if (!(p >= 0 && p <= 1))
    fail_argument("Dropout: the probability is %g, and has to be from 0 to 1", p);
}

ShardTensor Dropout::forward(const ShardTensor& x) {
  if (!is_training() || p_ == 0) return x;
  const ReplicaGroup* replica_group = ReplicaGroup::around(x);
  if (replica_group == nullptr) return dropout(x, p_);
  const ShardTensor all = replica_group->joined("Dropout", flatten(unsqueeze(x, 0)));
  return reshape(replica_group->own_rows(dropout(all, p_, {.generator = replica_group->generator}),
                                         all.spec()),
                 x.shape());
}

Lambda::Lambda(std::function<ShardTensor(const ShardTensor&)> fn) : fn_(std::move(fn)) {
  if (!fn_) fail_argument("Lambda: the function is empty; pass one");
}

Value Sequential::call(const Arguments& arguments) {
  if (children().empty()) return arguments[0];
  Arguments next = arguments;
  for (const auto& [name, child] : children()) next = {.positional = {(*child)(next)}};
  return next[0];
}

}  // namespace shardtensor::nn
