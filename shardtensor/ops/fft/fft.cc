#include "shardtensor/ops/fft.h"

#include <cmath>

#include "shardtensor/core/graph.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft/spectral.h"

namespace shardtensor {

using namespace internal;
using enum TransformKind;

namespace {

// A transform of one kind along some dimensions, the last of which is the real one if any is.
struct Fourier {
  TransformKind kind;
  std::vector<int> dims;
  int64_t real_length;
  double scale;

  ShardTensor operator()(const ShardTensor& x) const {
    const bool is_forward = kind == kForward || kind == kFromReal;
    std::vector<TransformStep> steps;
    steps.reserve(dims.size());
    for (const int dim : dims) steps.push_back({is_forward ? kForward : kBackward, dim});
    steps.back().kind = kind;
    if (kind == kFromReal) std::rotate(steps.begin(), steps.end() - 1, steps.end());
    return transformed(x.detach(), steps, real_length, scale);
  }

  ShardTensor adjoint(const ShardTensor& gradient) const {
    const auto as = [&](TransformKind other) { return Fourier{other, dims, real_length, scale}; };
    if (kind == kFromReal)
      return as(kToReal)(with_twins_scaled(gradient, dims.back(), real_length, 0.5));
    if (kind == kToReal)
      return with_twins_scaled(as(kFromReal)(gradient), dims.back(), real_length, 2);
    return as(kind == kForward ? kBackward : kForward)(gradient);
  }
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
  Fourier fourier = {kind, dims_of(x, options), 0, 1};
  ShardTensor input = x;
  double size = 1;
  for (int index = 0; index < std::ssize(fourier.dims); ++index) {
    const int dim = fourier.dims[index];
    const bool is_halved = kind == kToReal && dim == fourier.dims.back();
    const int64_t n = !options.n.empty() ? options.n[index]
                      : is_halved        ? 2 * (x.shape()[dim] - 1)
                                         : x.shape()[dim];
    if (n < 1)
      throw_invalid_argument("the length along dimension %d is %d, and has to be 1 or more", dim,
                             n);
    input = resized(input, dim, is_halved ? n / 2 + 1 : n);
    fourier.real_length = n;
    size *= static_cast<double>(n);
  }
  const bool is_forward = kind == kForward || kind == kFromReal;
  if (options.norm == (is_forward ? FftNorm::kForward : FftNorm::kBackward))
    fourier.scale = 1 / size;
  if (options.norm == FftNorm::kOrtho) fourier.scale = 1 / std::sqrt(size);
  return record(fourier(input), {input}, {}, [fourier](const BackwardContext& from, int) {
    return fourier.adjoint(from.gradient());
  });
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
