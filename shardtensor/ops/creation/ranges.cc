#include "shardtensor/ops/ranges.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/lineage.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/creation/generate.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;
using enum Function;

namespace {

Formula affine(DType dtype, const Scalar& start, const Scalar& step) {
  return {kAdd, dtype, {Formula(kMultiply, dtype, {Formula::position(), step}), start}};
}

// Positions from `negative_from` on stand for those `n` lower.
ShardTensor frequencies(const ShardSpec& spec, int64_t n, int64_t negative_from,
                        const FrequencyOptions& options) {
  if (options.spacing == 0 || !is_inexact(options.dtype))
    throw_invalid_argument("the spacing cannot be 0, nor the dtype an exact one");
  const Formula position = Formula::position();
  const Formula cycles(kWhere, DType::kInt64,
                       {Formula(kLess, DType::kInt64, {position, negative_from}), position,
                        Formula(kSubtract, DType::kInt64, {position, n})});
  return generate(spec, options.dtype, hash_of("frequencies", n, negative_from, options.spacing),
                  {kMultiply, kWide, {cycles, 1 / (static_cast<double>(n) * options.spacing)}});
}

}  // namespace

ShardTensor arange(const ShardSpec& spec, const ArangeOptions& options) {
  const OperatorCall call("arange", spec);
  const DType given = promote_types(options.start.dtype(), options.step.dtype());
  const DType working = is_inexact(options.start.dtype()) || is_inexact(options.step.dtype())
                            ? widest(given)
                            : DType::kInt64;
  const Scalar start = options.start.to(working, call.name());
  const Scalar step = options.step.to(working, call.name());
  const DType dtype = options.dtype.value_or(working);
  if (!is_storable(working, dtype))
    throw_invalid_argument("%s cannot hold steps of %s from %s", to_string(dtype), to_string(step),
                           to_string(start));
  if (!is_inexact(dtype) && spec.shape().numel() > 0) {
    int64_t last = 0;
    if (__builtin_mul_overflow(step.to<int64_t>(""), spec.shape().numel() - 1, &last) ||
        __builtin_add_overflow(last, start.to<int64_t>(""), &last)) {
      throw_invalid_argument("the last value overflows int64");
    }
    for (const Scalar& end : {start, Scalar(last)}) end.to(dtype, call.name());
  }
  return generate(spec, dtype, hash_of("arange", start, step), affine(working, start, step));
}

ShardTensor linspace(const ShardSpec& spec, double start, double stop,
                     const LinspaceOptions& options) {
  const OperatorCall call("linspace", spec);
  const int64_t intervals = std::max<int64_t>(spec.shape().numel() - (options.endpoint ? 1 : 0), 1);
  // Finite ends may be further apart than a double can say.
  const double unit = std::isfinite(stop - start) ? 1 : 2;
  Formula values =
      affine(kWide, start / unit, (stop / unit - start / unit) / static_cast<double>(intervals));
  if (unit != 1) values = {kMultiply, kWide, {values, unit}};
  values = {kWhere,
            kWide,
            {Formula(kEqual, DType::kInt64, {Formula::position(), intervals}), stop, values}};
  if (!is_inexact(options.dtype)) values = {kFloor, kWide, {values}};
  return generate(spec, options.dtype, hash_of("linspace", start, stop, intervals), values);
}

ShardTensor eye(const ShardSpec& spec, const EyeOptions& options) {
  const OperatorCall call("eye", spec);
  const int ndim = spec.shape().size();
  if (ndim < 2)
    throw_invalid_argument("the shape %s does not have 2 dimensions or more",
                           to_string(spec.shape()));
  const Shape steps = with_extent(with_extent(Shape::filled(ndim, 0), ndim - 2, -1), ndim - 1, 1);
  return generate(spec, options.dtype, hash_of("eye", options.offset),
                  {kEqual, DType::kInt64, {Formula::position(), options.offset}}, steps);
}

ShardTensor fftfreq(const ShardSpec& spec, const FrequencyOptions& options) {
  const OperatorCall call("fftfreq", spec);
  const int64_t n = spec.shape().numel();
  return frequencies(spec, n, n - n / 2, options);
}

ShardTensor rfftfreq(const ShardSpec& spec, int64_t n, const FrequencyOptions& options) {
  const OperatorCall call("rfftfreq", spec);
  if (n < 1 || spec.shape().numel() != n / 2 + 1)
    throw_invalid_argument("the shape %s does not have n / 2 + 1 elements for n = %d",
                           to_string(spec.shape()), n);
  return frequencies(spec, n, n, options);
}

}  // namespace shardtensor
