#include "shardtensor/ops/fft/spectral.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

using enum TransformKind;
using Number = std::complex<double>;

DType spectrum_dtype(DType dtype) { return promote_types(inexact_dtype(dtype), DType::kComplex64); }

// Returns a table of `fn(index)`. It is cut as `x` is along the dimensions from `first` to `last`,
// and has the extent 1 elsewhere.
template <typename Fn>
ShardTensor table_for(const ShardTensor& x, int first, int last, const Fn& fn) {
  SpecBuilder builder(resolved_spec(x));
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (dim < first || dim > last) builder.unshard(dim, Replicate()).resize(dim, 1);
  }
  using T = decltype(fn(Shape()));
  const DType dtype = spectrum_dtype(x.dtype());
  return converted_to(from_function<T>(builder.spec(), fn),
                      is_complex(dtype_of<T>()) ? dtype : real_dtype(dtype));
}

// Returns the `n`-th root of unity to the power `a * b`, with the sign of the transform's
// direction.
Number root_of_unity(TransformKind kind, int64_t a, int64_t b, int64_t n) {
  const auto steps = static_cast<double>(static_cast<__uint128_t>(a) * static_cast<uint64_t>(b) %
                                         static_cast<uint64_t>(n));
  return std::polar(
      1.0, (kind == kForward ? -2 : 2) * std::numbers::pi * steps / static_cast<double>(n));
}

ShardTensor with_default_cuts(const ShardTensor& x, int dim) {
  return reshard_if_needed(x, SpecBuilder(x.spec()).resize(dim, x.shape()[dim]).spec());
}

// A line of rows * columns is a matrix, whose transform is that of its columns and then its rows.
ShardTensor as_matrix(const ShardTensor& x, TransformStep step, int64_t rows) {
  const auto [kind, dim] = step;
  const int64_t n = x.shape()[dim];
  const ShardTensor matrix = reshape(x, with_dim(with_extent(x.shape(), dim, n / rows), dim, rows));
  const ShardTensor half_done = transformed(matrix, {step}, 0, 1);
  half_done *= table_for(half_done, dim, dim + 1, [&](const Shape& i) {
    return root_of_unity(step.kind, i[step.dim], i[step.dim + 1], n);
  });
  return reshape(transpose(transformed(half_done, {{kind, dim + 1}}, 0, 1), dim, dim + 1),
                 x.shape());
}

// In Bluestein's method the transform is a convolution with a chirp, which can be computed at any
// longer length.
ShardTensor by_convolution(const ShardTensor& x, TransformStep step, int64_t least_length) {
  const int dim = step.dim;
  const int64_t n = x.shape()[dim];
  const auto length =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(2 * n - 1, least_length))));
  const auto chirp = [&](int64_t j) { return root_of_unity(step.kind, j, j, 2 * n); };
  const auto chirped = [&](const ShardTensor& values) {
    return values * table_for(values, dim, dim, [&](const Shape& i) { return chirp(i[dim]); });
  };
  const ShardTensor signal = resized(chirped(x), dim, length);
  const ShardTensor filter = table_for(signal, dim, dim, [&](const Shape& i) {
    const int64_t distance = std::min(i[dim], length - i[dim]);
    return distance < n ? std::conj(chirp(distance)) : Number();
  });
  const ShardTensor product =
      transformed(signal, {{kForward, dim}}, 0, 1) * transformed(filter, {{kForward, dim}}, 0, 1);
  return chirped(resized(
      transformed(product, {{kBackward, dim}}, 0, 1 / static_cast<double>(length)), dim, n));
}

// Transforms a sharded dimension whose axes no other dimension can take over.
ShardTensor along_split_lines(const ShardTensor& x, TransformStep step, int64_t real_length) {
  const int dim = step.dim;
  const int64_t n = x.shape()[dim];
  if (step.kind == kFromReal)
    return resized(along_split_lines(x, {kForward, dim}, 0), dim, n / 2 + 1);
  if (step.kind == kToReal)
    return real(
        transformed(resized(scale_conjugate_pairs(x, dim, real_length, 2), dim, real_length),
                    {{kBackward, dim}}, 0, 1));
  const int64_t pieces = x.spec().layout().pieces(dim);
  auto rows = static_cast<int64_t>(std::sqrt(n));
  while (n % rows != 0) --rows;
  return rows >= pieces ? as_matrix(x, step, rows) : by_convolution(x, step, 4 * pieces * pieces);
}

// Returns the spec under which `dim` is whole, unless that would leave ranks idle that need not be.
std::optional<ShardSpec> transposed_spec(const ShardSpec& spec, int dim,
                                         const std::vector<TransformStep>& pending) {
  SpecBuilder builder(spec);
  const int64_t pieces = builder.pieces(dim);
  std::vector<int> others = builder.dims_but(dim);
  std::ranges::stable_partition(others, [&](int other) {
    return std::ranges::count(pending, other, &TransformStep::dim) == 0;
  });
  const auto has_room = [&](int other) {
    return builder.shape[other] / builder.pieces(other) >= pieces;
  };
  // Sharding a dimension that needs no more transforms saves a later transpose, even if its shards
  // are less equal.
  const auto roomy = std::ranges::find_if(
      others, [&](int other) { return has_room(other) && builder.pieces(other) == 1; });
  const std::optional<int> new_dim =
      roomy != others.end() ? *roomy : builder.best_dim_to_shard(dim, others);
  if (!new_dim && builder.shape[dim] == 1) return builder.unshard(dim, Replicate()).spec();
  if (!new_dim || (!has_room(*new_dim) && builder.shape[dim] >= 4 * pieces * pieces &&
                   builder.shape[*new_dim] < pieces))
    return std::nullopt;
  return builder.unshard(dim, Shard(*new_dim)).spec();
}

// Takes out the steps that can run under this layout.
std::vector<TransformStep> take_ready(std::vector<TransformStep>& steps, const Layout& layout) {
  std::vector<TransformStep> ready;
  std::vector<TransformStep> waiting;
  for (const TransformStep& step : steps) {
    const bool is_held_up =
        !waiting.empty() && (step.kind == kToReal || waiting[0].kind == kFromReal);
    (is_held_up || layout.pieces(step.dim) > 1 ? waiting : ready).push_back(step);
  }
  steps = std::move(waiting);
  return ready;
}

}  // namespace

ShardTensor transformed(ShardTensor x, std::vector<TransformStep> steps, int64_t real_length,
                        double scale) {
  const DType dtype = spectrum_dtype(x.dtype());
  x = reshard_if_needed(x, resolved_spec(x));
  bool is_scratch = false;
  while (!steps.empty()) {
    if (const std::vector<TransformStep> ready = take_ready(steps, x.spec().layout());
        !ready.empty()) {
      SpecBuilder builder(x.spec());
      if (ready[0].kind == kFromReal) builder.resize(ready[0].dim, x.shape()[ready[0].dim] / 2 + 1);
      if (ready.back().kind == kToReal) builder.resize(ready.back().dim, real_length);
      const DType result = ready.back().kind == kToReal ? real_dtype(dtype) : dtype;
      const ShardTensor out = is_scratch && x.dtype() == dtype && result == dtype
                                  ? x
                                  : allocate(operation(), builder.spec(), result);
      transform(ready, out.local(), x.local(), steps.empty() ? scale : 1);
      x = out;
    } else if (const std::optional<ShardSpec> spec =
                   transposed_spec(x.spec(), steps[0].dim, steps)) {
      permit_move(operation(), x.spec().layout(), spec->layout());
      x = redistribute_as(operation(), x, *spec);
    } else {
      x = along_split_lines(x, steps[0], real_length);
      steps.erase(steps.begin());
      if (steps.empty() && scale != 1) x *= scale;
    }
    is_scratch = true;
  }
  return x;
}

ShardTensor resized(const ShardTensor& x, int dim, int64_t extent) {
  if (extent == x.shape()[dim]) return x;
  if (extent < x.shape()[dim]) return with_default_cuts(slice(x, dim, 0, extent), dim);
  const ShardTensor result =
      zeros(SpecBuilder(resolved_spec(x)).resize(dim, extent).spec(), x.dtype());
  assign(slice(result, dim, 0, x.shape()[dim]), x);
  return result;
}

ShardTensor scale_conjugate_pairs(const ShardTensor& x, int dim, int64_t real_length,
                                  double factor) {
  return x * table_for(x, dim, dim, [&](const Shape& i) {
           return i[dim] == 0 || 2 * i[dim] == real_length ? 1 : factor;
         });
}

}  // namespace shardtensor::internal
