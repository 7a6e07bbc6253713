#include "shardtensor/ops/fft.h"

#include <cmath>

#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft/spectral.h"

namespace shardtensor {

using namespace internal;
using enum TransformKind;

namespace {

// This primitive transforms some dimensions. In a real transform, the last of them is the real one.
class Fourier final : public LinearPrimitive {
 public:
  Fourier(TransformKind kind, std::vector<int> dims, int64_t real_length, double scale)
      : kind_(kind), dims_(std::move(dims)), real_length_(real_length), scale_(scale) {}

  uint64_t hash() const override { return hash_of("Fourier", kind_, dims_, real_length_, scale_); }

  Tensors evaluate(Inputs inputs) const override {
    const bool is_forward = kind_ == kForward || kind_ == kFromReal;
    std::vector<TransformStep> steps;
    steps.reserve(dims_.size());
    for (const int dim : dims_) steps.push_back({is_forward ? kForward : kBackward, dim});
    steps.back().kind = kind_;
    if (kind_ == kFromReal) std::rotate(steps.begin(), steps.end() - 1, steps.end());
    return {transformed(inputs[0], steps, real_length_, scale_)};
  }

  Tensors vjp(const BackwardContext& context) const override {
    const auto as = [&](TransformKind kind, const ShardTensor& x) {
      return dispatch(Fourier(kind, dims_, real_length_, scale_), x);
    };
    const ShardTensor& gradient = context.gradient();
    if (kind_ == kFromReal)
      return {as(kToReal, scale_conjugate_pairs(gradient, dims_.back(), real_length_, 0.5))};
    if (kind_ == kToReal)
      return {scale_conjugate_pairs(as(kFromReal, gradient), dims_.back(), real_length_, 2)};
    return {as(kind_ == kForward ? kBackward : kForward, gradient)};
  }

 private:
  TransformKind kind_;
  std::vector<int> dims_;
  int64_t real_length_;
  double scale_;
};

std::vector<int> dims_of(const ShardTensor& x, const FftnOptions& options) {
  std::vector<int> dims = checked_dims(options.dims, x.ndim());
  if (options.dims.is_all() && !options.n.empty() && options.n.size() < x.ndim())
    dims.erase(dims.begin(), dims.end() - options.n.size());
  if (dims.empty()) throw_invalid_argument("there is no dimension to transform");
  if (!options.n.empty() && options.n.size() != std::ssize(dims))
    throw_invalid_argument("the lengths %s are not one for each of %d dimensions",
                           to_string(options.n), dims.size());
  return dims;
}

ShardTensor run(const char* name, TransformKind kind, const ShardTensor& x,
                const FftnOptions& options) {
  const OperatorCall call(name, x);
  require_transforms(call.name(), x.device());
  if (kind == kFromReal && is_complex(x.dtype()))
    throw_invalid_argument("the input has to be real");
  const std::vector<int> dims = dims_of(x, options);
  int64_t real_length = 0;
  ShardTensor input = x;
  double size = 1;
  for (int index = 0; index < std::ssize(dims); ++index) {
    const int dim = dims[index];
    const bool is_halved = kind == kToReal && dim == dims.back();
    const int64_t n = !options.n.empty() ? options.n[index]
                      : is_halved        ? 2 * (x.shape()[dim] - 1)
                                         : x.shape()[dim];
    if (n < 1)
      throw_invalid_argument("the length along dimension %d is %d, and has to be 1 or more", dim,
                             n);
    input = resized(input, dim, is_halved ? n / 2 + 1 : n);
    real_length = n;
    size *= static_cast<double>(n);
  }
  const bool is_forward = kind == kForward || kind == kFromReal;
  double scale = 1;
  if (options.norm == (is_forward ? FftNorm::kForward : FftNorm::kBackward)) scale = 1 / size;
  if (options.norm == FftNorm::kOrtho) scale = 1 / std::sqrt(size);
  return dispatch(Fourier(kind, dims, real_length, scale), input);
}

FftnOptions along_one(const FftOptions& options) {
  return {options.n ? Shape{*options.n} : Shape(), options.dim, options.norm};
}

}  // namespace

ShardTensor fft(const ShardTensor& x, const FftOptions& options) {
  return run("fft", kForward, x, along_one(options));
}

ShardTensor ifft(const ShardTensor& x, const FftOptions& options) {
  return run("ifft", kBackward, x, along_one(options));
}

ShardTensor rfft(const ShardTensor& x, const FftOptions& options) {
  return run("rfft", kFromReal, x, along_one(options));
}

ShardTensor irfft(const ShardTensor& x, const FftOptions& options) {
  return run("irfft", kToReal, x, along_one(options));
}

ShardTensor fftn(const ShardTensor& x, const FftnOptions& options) {
  return run("fftn", kForward, x, options);
}

ShardTensor ifftn(const ShardTensor& x, const FftnOptions& options) {
  return run("ifftn", kBackward, x, options);
}

ShardTensor rfftn(const ShardTensor& x, const FftnOptions& options) {
  return run("rfftn", kFromReal, x, options);
}

ShardTensor irfftn(const ShardTensor& x, const FftnOptions& options) {
  return run("irfftn", kToReal, x, options);
}

}  // namespace shardtensor
