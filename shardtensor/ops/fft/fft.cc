#include "shardtensor/ops/fft.h"

#include <cmath>
#include <numbers>

#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise/elementwise_operator.h"
#include "shardtensor/ops/fft/composed.h"
#include "shardtensor/ops/fft/history.h"
#include "shardtensor/ops/fft/spectral.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;
using enum TransformKind;

namespace {

// This struct describes a transform along some dimensions.
struct TransformSpec {
  bool is_forward() const { return kind == kForward || kind == kFromReal; }

  // The first dimension is the likeliest to be sharded, so it goes last, or first on the way back.
  TransformPlan plan() const {
    std::vector<TransformStep> steps;
    steps.reserve(dims.size());
    for (const int dim : dims) steps.push_back({is_forward() ? kForward : kBackward, dim, trig});
    steps.back().kind = kind;
    const bool is_real = kind == kFromReal || kind == kToReal;
    std::ranges::sort(steps.begin(), steps.end() - (is_real ? 1 : 0), {}, &TransformStep::dim);
    if (is_forward()) std::ranges::reverse(steps);
    return {std::move(steps), scale, real_length, goal, low_modes, in_space};
  }

  TransformKind kind;
  /// This is as in `TransformStep`.
  std::optional<TrigKind> trig;
  /// In a real transform, the last of these is the real one, and has the length `real_length`.
  std::vector<int> dims;
  int64_t real_length = 0;
  double scale = 1;
  std::optional<ShardSpec> goal = {};
  /// These are as in `TransformPlan`.
  Shape low_modes = {};
  Shape in_space = {};
};

// This primitive transforms its first input. If there is a second, the result overwrites that.
class SpectralTransform final : public LinearPrimitive {
 public:
  explicit SpectralTransform(TransformSpec spec, Effect effect = Effect::kNew)
      : LinearPrimitive(effect), spec_(std::move(spec)) {}

  uint64_t hash() const override {
    const TrigKind trig = spec_.trig.value_or(TrigKind{false, 0});
    return hash_of("SpectralTransform", spec_.kind, trig.is_sine, trig.type, spec_.dims,
                   spec_.real_length, spec_.scale, spec_.low_modes, spec_.in_space);
  }

  Tensors evaluate(Inputs inputs) const override {
    if (effect() == Effect::kNew) return {transformed(inputs[0], spec_.plan())};
    inputs[1].shared_state()->storage().begin_write(operation());
    return {transformed(inputs[0], spec_.plan(), inputs[1])};
  }

  Tensors vjp(const BackwardContext& context) const override {
    const auto& [kind, trig, dims, real_length, scale, goal, low_modes, in_space] = spec_;
    TransformSpec adjoint = spec_;
    adjoint.kind = spec_.is_forward() ? kBackward : kForward;
    if (kind == kFromReal || kind == kToReal) adjoint.kind = kind == kToReal ? kFromReal : kToReal;
    if (trig) adjoint.trig = trig->inverse();
    adjoint.goal = without_partial(context.spec_of(0));
    // Only a goal can tell low modes, which may be replicated, to give a sharded field.
    if (has_partial(context.spec_of(0)) && low_modes.empty()) adjoint.goal = std::nullopt;

    ShardTensor gradient = context.gradient();
    if (kind == kFromReal)
      gradient = scale_conjugate_pairs(gradient, dims.back(), real_length, 0.5);
    if (trig) gradient = scale_wall_samples(gradient, trig->inverse(), dims, 2);
    gradient = dispatch(SpectralTransform(adjoint), gradient);
    if (trig) gradient = scale_wall_samples(gradient, *trig, dims, 0.5);
    if (kind == kToReal) gradient = scale_conjugate_pairs(gradient, dims.back(), real_length, 2);
    return {gradient};
  }

 private:
  TransformSpec spec_;
};

std::vector<int> dims_of(const ShardTensor& x, const FftnOptions& options) {
  std::vector<int> dims = checked_dims(options.dims, x.ndim());
  const int count = (options.n.empty() ? options.modes : options.n).size();
  if (options.dims.is_all() && count > 0 && count < x.ndim())
    dims.erase(dims.begin(), dims.end() - count);
  if (dims.empty()) throw_invalid_argument("there is no dimension to transform");
  if (!options.n.empty() && options.n.size() != std::ssize(dims))
    throw_invalid_argument("the lengths %s are not one for each of %d dimensions",
                           to_string(options.n), dims.size());
  if (!options.modes.empty() && options.modes.size() != std::ssize(dims))
    throw_invalid_argument("the modes %s are not one for each of %d dimensions",
                           to_string(options.modes), dims.size());
  return dims;
}

// Returns the shape of `x` with the length in space along each transformed dimension.
Shape shape_in_space(const ShardTensor& x, const TransformSpec& spec, const Shape& lengths) {
  const int64_t least = spec.trig == TrigKind{false, 1} ? 2 : 1;
  Shape shape = x.shape();
  if (spec.kind == kToReal) shape[spec.dims.back()] = 2 * (shape[spec.dims.back()] - 1);
  for (int index = 0; index < std::ssize(spec.dims); ++index) {
    const int dim = spec.dims[index];
    if (!lengths.empty()) shape[dim] = lengths[index];
    if (shape[dim] < least) {
      throw_invalid_argument("the length along dimension %d is %d, and has to be %d or more", dim,
                             shape[dim], least);
    }
  }
  return shape;
}

// Returns the shape of a spectrum that has only these `modes`.
Shape shape_of_low_modes(const TransformSpec& spec, Shape in_space, const Shape& modes) {
  for (int index = 0; index < modes.size(); ++index) {
    const int dim = spec.dims[index];
    const bool is_halved =
        (spec.kind == kFromReal || spec.kind == kToReal) && dim == spec.dims.back();
    const int64_t most = in_space[dim] / 2 + (is_halved ? 1 : 0);
    if (modes[index] < 1 || modes[index] > most) {
      throw_invalid_argument(
          "dimension %d is to keep %d modes, but its length of %d allows at least 1 and at most %d",
          dim, modes[index], in_space[dim], most);
    }
    in_space[dim] = (is_halved ? 1 : 2) * modes[index];
  }
  return in_space;
}

double scale_for(FftNorm norm, const TransformSpec& spec, const Shape& in_space) {
  double size = 1;
  for (const int dim : spec.dims)
    size *= static_cast<double>(spec.trig ? spec.trig->period(in_space[dim]) : in_space[dim]);
  if (norm == FftNorm::kOrtho) return 1 / std::sqrt(size);
  return (norm == FftNorm::kForward) == spec.is_forward() ? 1 / size : 1;
}

// Transforms an `x` that has the right lengths.
ShardTensor dispatch_transform(const TransformSpec& spec, bool is_ortho, const ShardTensor& x,
                               const ShardTensor& out) {
  if (spec.trig && is_ortho) {
    constexpr double kWeight = std::numbers::sqrt2;
    const ShardTensor result =
        dispatch(SpectralTransform(spec), scale_wall_samples(x, *spec.trig, spec.dims, kWeight));
    return stored(scale_wall_samples(result, spec.trig->inverse(), spec.dims, 1 / kWeight), out);
  }
  const std::array both = {x, out};
  if (out.defined() && out.dtype() == spec.plan().result_dtype(x.dtype()) &&
      !has_partial(out.spec()) && !is_differentiated(both))
    return dispatch(SpectralTransform(spec, Primitive::Effect::kWrite), both);
  return stored(dispatch(SpectralTransform(spec), x), out);
}

// For an inverse sine or cosine transform, `trig` is the transform that it undoes.
ShardTensor run_transform(const char* name, TransformKind kind, const ShardTensor& x,
                          const FftnOptions& options, const ShardTensor& out,
                          std::optional<TrigKind> trig = {}) {
  const std::array operands = {x, out};
  const OperatorCall call(name, std::span(operands).first(out.defined() ? 2 : 1));
  if (kind == kFromReal && is_complex(x.dtype()))
    throw_invalid_argument("the input has to be real");
  if (trig && (trig->type < 1 || trig->type > 4))
    throw_invalid_argument("the type is %d, and has to be 1, 2, 3 or 4", trig->type);
  if (trig && kind == kBackward) trig = trig->inverse();

  TransformSpec spec = {kind, trig, dims_of(x, options)};
  const bool keeps_low_modes = !options.modes.empty();
  if (keeps_low_modes && !spec.is_forward() && options.n.empty())
    throw_invalid_argument("low modes do not tell the lengths of their field, so give n too");
  const Shape in_space = shape_in_space(x, spec, options.n);
  check_shape(call.name(), in_space, item_size(spectrum_dtype(x.dtype())));
  spec.real_length = in_space[spec.dims.back()];
  spec.scale = scale_for(options.norm, spec, in_space);
  Shape spectrum = in_space;
  if (keeps_low_modes) {
    spectrum = spec.low_modes = shape_of_low_modes(spec, in_space, options.modes);
    spec.in_space = in_space;
    if (!spec.is_forward() && x.shape() != spectrum) {
      throw_invalid_argument("for the modes %s, the spectrum has to have the shape %s",
                             to_string(options.modes), to_string(spectrum));
    }
  } else if (kind == kFromReal || kind == kToReal) {
    spectrum[spec.dims.back()] = spec.real_length / 2 + 1;
  }
  const Shape& result_shape = spec.is_forward() ? spectrum : in_space;
  if (out.defined() && out.shape() != result_shape) {
    throw_invalid_argument("out has the shape %s, and needs that of the result, %s",
                           to_string(out.shape()), to_string(result_shape));
  }

  const HistoryUpdate update =
      history_after(x, spec.dims, !spec.is_forward(), result_shape, keeps_low_modes);
  spec.goal = out.defined() ? without_partial(out.spec()) : update.origin;
  ShardTensor input = x;
  for (const int dim : spec.dims)
    input = resized(input, dim, (spec.is_forward() ? in_space : spectrum)[dim]);
  ShardTensor result = dispatch_transform(spec, options.norm == FftNorm::kOrtho, input, out);
  result.shared_state()->transforms = update.history;
  return result;
}

FftnOptions along_one(const FftOptions& options) {
  return {options.n ? Shape{*options.n} : Shape(), options.dim, options.norm,
          options.modes ? Shape{*options.modes} : Shape()};
}

ShardTensor run_trig(const char* name, TransformKind kind, bool is_sine, const ShardTensor& x,
                     const DctOptions& options, const ShardTensor& out) {
  return run_transform(name, kind, x, along_one({options.n, options.dim, options.norm}), out,
                       TrigKind{is_sine, options.type});
}

ShardTensor run_trig(const char* name, TransformKind kind, bool is_sine, const ShardTensor& x,
                     const DctnOptions& options, const ShardTensor& out) {
  return run_transform(name, kind, x, {options.n, options.dims, options.norm}, out,
                       TrigKind{is_sine, options.type});
}

}  // namespace

ShardTensor fft(const ShardTensor& x, const FftOptions& options, const ShardTensor& out) {
  return run_transform("fft", kForward, x, along_one(options), out);
}

ShardTensor ifft(const ShardTensor& x, const FftOptions& options, const ShardTensor& out) {
  return run_transform("ifft", kBackward, x, along_one(options), out);
}

ShardTensor rfft(const ShardTensor& x, const FftOptions& options, const ShardTensor& out) {
  return run_transform("rfft", kFromReal, x, along_one(options), out);
}

ShardTensor irfft(const ShardTensor& x, const FftOptions& options, const ShardTensor& out) {
  return run_transform("irfft", kToReal, x, along_one(options), out);
}

ShardTensor fftn(const ShardTensor& x, const FftnOptions& options, const ShardTensor& out) {
  return run_transform("fftn", kForward, x, options, out);
}

ShardTensor ifftn(const ShardTensor& x, const FftnOptions& options, const ShardTensor& out) {
  return run_transform("ifftn", kBackward, x, options, out);
}

ShardTensor rfftn(const ShardTensor& x, const FftnOptions& options, const ShardTensor& out) {
  return run_transform("rfftn", kFromReal, x, options, out);
}

ShardTensor irfftn(const ShardTensor& x, const FftnOptions& options, const ShardTensor& out) {
  return run_transform("irfftn", kToReal, x, options, out);
}

ShardTensor dct(const ShardTensor& x, const DctOptions& options, const ShardTensor& out) {
  return run_trig("dct", kForward, /*is_sine=*/false, x, options, out);
}

ShardTensor idct(const ShardTensor& x, const DctOptions& options, const ShardTensor& out) {
  return run_trig("idct", kBackward, /*is_sine=*/false, x, options, out);
}

ShardTensor dctn(const ShardTensor& x, const DctnOptions& options, const ShardTensor& out) {
  return run_trig("dctn", kForward, /*is_sine=*/false, x, options, out);
}

ShardTensor idctn(const ShardTensor& x, const DctnOptions& options, const ShardTensor& out) {
  return run_trig("idctn", kBackward, /*is_sine=*/false, x, options, out);
}

ShardTensor dst(const ShardTensor& x, const DctOptions& options, const ShardTensor& out) {
  return run_trig("dst", kForward, /*is_sine=*/true, x, options, out);
}

ShardTensor idst(const ShardTensor& x, const DctOptions& options, const ShardTensor& out) {
  return run_trig("idst", kBackward, /*is_sine=*/true, x, options, out);
}

ShardTensor dstn(const ShardTensor& x, const DctnOptions& options, const ShardTensor& out) {
  return run_trig("dstn", kForward, /*is_sine=*/true, x, options, out);
}

ShardTensor idstn(const ShardTensor& x, const DctnOptions& options, const ShardTensor& out) {
  return run_trig("idstn", kBackward, /*is_sine=*/true, x, options, out);
}

}  // namespace shardtensor
