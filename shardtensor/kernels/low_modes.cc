#include "shardtensor/kernels/low_modes.h"

#include <algorithm>
#include <complex>
#include <numbers>
#include <vector>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/tiles.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kCpuSpectrumBytesPerThread = 256 << 10;
constexpr int64_t kGpuSpectrumBytes = 128 << 20;

DType complex_dtype_of(const Tensor& tensor) {
  return real_dtype(tensor.dtype()) == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
}

// Returns the step's complex factors as [cells, modes]. For a step to real numbers they are
// conjugated, so that a real product of the parts gives the real part of the complex product.
Tensor fourier_matrix(const TransformStep& step, int64_t length, int64_t first, const Shape& shape,
                      double scale) {
  const double turn = (step.kind == TransformKind::kBackward ? 2 : -2) * std::numbers::pi;
  std::vector<std::complex<double>> roots(length);
  for (int64_t j = 0; j < length; ++j)
    roots[j] = scale * std::polar(1.0, turn * static_cast<double>(j) / static_cast<double>(length));
  Tensor matrix = Tensor::empty(shape, DType::kComplex128);
  auto* entries = matrix.elements<std::complex<double>>();
  const int64_t modes = shape[1];
  for (int64_t k = 0; k < modes; ++k) {
    const int64_t frequency = step.is_real() || 2 * k < modes ? k : length - modes + k;
    const bool is_a_pair = step.kind == TransformKind::kToReal && k != 0 && 2 * k != length;
    for (int64_t j = 0; j < shape[0]; ++j)
      entries[j * modes + k] = (is_a_pair ? 2.0 : 1.0) * roots[(first + j) * frequency % length];
  }
  return matrix;
}

// Views a compact complex matrix as a real one with twice the columns.
Tensor with_parts_as_columns(const Tensor& matrix) {
  return reshaped(parts_of(matrix), {matrix.shape()[0], 2 * matrix.shape()[1]});
}

}  // namespace

void transform_low_modes(const TransformStep& step, const Tensor& out, const Tensor& in,
                         double scale) {
  if (out.numel() == 0) return;
  const int dim = step.dim;
  const int64_t length = (step.is_forward() ? in : out).shape()[dim];
  const int64_t kept = (step.is_forward() ? out : in).shape()[dim];
  const int64_t all = step.is_real() ? length / 2 + 1 : length;
  const int64_t negative = step.is_real() ? 0 : kept / 2;
  const DType dtype = complex_dtype_of(out);
  const int64_t bytes =
      out.device().is_cpu() ? kCpuSpectrumBytesPerThread * kernel_threads() : kGpuSpectrumBytes;
  const Shape lines = with_extent(out.shape(), dim, 1);
  const Shape tile = run_within(lines, std::max<int64_t>(bytes / (all * item_size(dtype)), 1));
  const Tensor buffer = Tensor::empty(with_extent(tile, dim, all), dtype, out.device());
  // An inverse step writes only the low modes of the buffer, so the others stay zero.
  if (!step.is_forward()) buffer.fill(0);

  const auto copy_modes = [&](const Tensor& to, const Tensor& from) {
    cast(to.slice(dim, 0, kept - negative).region(), from.slice(dim, 0, kept - negative).region());
    if (negative > 0)
      cast(to.slice(dim, -negative, all).region(), from.slice(dim, -negative, all).region());
  };
  for_each_tile_of(whole(lines), tile, [&](const Box& box) {
    const auto lines_of = [&](const Tensor& tensor) {
      return tensor.slice({box.offset, with_extent(box.shape, dim, tensor.shape()[dim])});
    };
    const Tensor spectrum = buffer.slice(whole(with_extent(box.shape, dim, all)));
    if (step.is_forward()) {
      transform({step}, spectrum, lines_of(in), scale);
      copy_modes(lines_of(out), spectrum);
    } else {
      copy_modes(spectrum, lines_of(in));
      transform({step}, lines_of(out), spectrum, scale);
    }
  });
}

void transform_parts_of_lines(const TransformStep& step, int64_t length, int64_t first,
                              const Tensor& out, const Tensor& in, double scale) {
  if (out.numel() == 0) return;
  if (in.numel() == 0) return out.fill(0);
  const int64_t from = in.shape()[step.dim];
  const int64_t to = out.shape()[step.dim];
  const DType complex = complex_dtype_of(out);
  const Shape shape = step.is_forward() ? Shape{from, to} : Shape{to, from};
  Tensor matrix = as_dtype(fourier_matrix(step, length, first, shape, scale), complex);
  if (!out.device().is_cpu()) matrix = matrix.to(out.device());
  if (step.is_real()) matrix = with_parts_as_columns(matrix);

  const int64_t lines = out.numel() / to;
  const DType read = step.kind == TransformKind::kFromReal ? real_dtype(complex) : complex;
  const Tensor rows = reshaped(as_dtype(in.transpose(step.dim, -1), read), {lines, from});
  const Tensor target = out.transpose(step.dim, -1);
  const bool is_direct = target.is_contiguous();
  const Tensor product = is_direct ? reshaped(target, {lines, to})
                                   : Tensor::empty({lines, to}, out.dtype(), out.device());
  multiply_into(step.kind == TransformKind::kFromReal ? with_parts_as_columns(product) : product,
                step.kind == TransformKind::kToReal ? with_parts_as_columns(rows) : rows,
                step.is_forward() ? matrix : matrix.transpose(0, 1));
  if (!is_direct) target.copy_from(reshaped(product, target.shape()));
}

}  // namespace shardtensor::internal
