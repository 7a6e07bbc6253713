#include "shardtensor/ops/convolution.h"

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/window_fetcher.h"
#include "shardtensor/kernels/convolution.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/window_geometry.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// Tiles are this large so that reading the weights is a small part of a tile's work.
constexpr int64_t kLeastPositionsPerTile = 1024;

// Runs a convolution from `input` to `output`, with its two adjoints. A transposed one runs from
// `output` to `input`. The specs are not Partial, but a result is Partial where it has to be.
struct Convolver {
  using enum ConvolutionPass;

  struct AllSides {
    ShardTensor input;
    ShardTensor weight;
    ShardTensor output;
  };

  // Given the weight, this computes the side that `pass` sets. Given both sides, it makes the
  // weight, from the same tiles.
  AllSides run(ConvolutionPass pass, const AllSides& given, const ShardTensor& bias = {}) const {
    const DType dtype = (pass == kForward ? given.input : given.output).dtype();
    const auto part_of = [](const ShardTensor& x, const ShardSpec& spec) {
      return x.defined() ? reshard_if_needed(x, spec).local() : Tensor();
    };
    const Tensor inputs = part_of(given.input, input);
    const Tensor weights =
        given.weight.defined() ? contiguous(part_of(given.weight, weight)) : Tensor();
    const Tensor outputs = part_of(given.output, output);
    AllSides made;
    if (inputs.defined() && outputs.defined()) {
      made.weight = allocate(operation(), summed_over(weight, output), dtype);
      made.weight.local().fill(0);
    }
    if (weights.defined() && pass == kForward)
      made.output = allocate(operation(), summed_over(output, input), dtype);
    const Tensor offsets = offsets_for(
        bias, pass == kForward ? summed_over(output, input) : summed_over(input, output));
    const WindowFetcher windows = make_windows();
    const auto cells = inputs.defined() ? std::optional(windows.fetch(inputs)) : std::nullopt;
    const Convolve convolve = convolution(filter());
    const auto run_tiles = [&](const WindowFetcher::FetchedWindow* sums) {
      for_each_tile(windows, dtype, [&](const WindowFetcher::Tile& tile) {
        const Tensor in = cells ? cells->read(tile.positions) : Tensor();
        const Tensor out = outputs.defined() ? outputs.slice(tile.local) : Tensor();
        if (made.weight.defined()) convolve(kToWeight, in, made.weight.local(), out);
        if (made.output.defined())
          set_tile(made.output.local(), tile.local, [&](const Tensor& values) {
            convolve(kForward, in, weights, values);
            if (bias.defined()) apply(Function::kAdd, dtype, values, {values, offsets});
          });
        if (sums == nullptr) return;
        const Tensor terms = Tensor::empty(tile.positions.shape, dtype, out.device());
        convolve(kToInput, terms, weights, out);
        sums->add(tile, terms);
      });
    };
    if (!weights.defined() || pass == kForward) {
      run_tiles(nullptr);
      return made;
    }
    const Tensor sums =
        windows.sum(dtype, [&](const WindowFetcher::FetchedWindow& into) { run_tiles(&into); });
    if (bias.defined()) apply(Function::kAdd, dtype, sums, {sums, offsets});
    made.input = wrap(summed_over(input, output), sums);
    return made;
  }

  // Lets `fn` fill the `box` of `part`, through a contiguous tensor.
  static void set_tile(const Tensor& part, const Box& box,
                       absl::FunctionRef<void(const Tensor&)> fn) {
    const Tensor view = part.slice(box);
    if (view.is_contiguous()) return fn(view);
    const Tensor values = Tensor::empty(box.shape, part.dtype(), part.device());
    fn(values);
    store_tile(part, box, values);
  }

  WindowFetcher make_windows() const {
    std::vector receptive_fields = {ReceptiveField::alike(), ReceptiveField::whole_piece()};
    for (const WindowGeometry& geometry : geometries)
      receptive_fields.push_back(
          {[geometry](Range windows) { return geometry.positions_for(windows); }});
    return {input, output, std::move(receptive_fields), edge};
  }

  Filter filter() const {
    Filter filter = {{}, {}, groups};
    for (const WindowGeometry& geometry : geometries) {
      filter.stride.push_back(geometry.stride);
      filter.dilation.push_back(geometry.dilation);
    }
    return filter;
  }

  void for_each_tile(const WindowFetcher& windows, DType dtype,
                     absl::FunctionRef<void(const WindowFetcher::Tile&)> fn) const {
    // Other dtypes than float32 copy the input once for each tap.
    auto cells = static_cast<double>(input.local_box().shape[1]);
    for (const WindowGeometry& geometry : geometries) {
      cells *= static_cast<double>(
          dtype == DType::kFloat32 ? geometry.stride : std::max(geometry.stride, geometry.taps));
    }
    const int64_t elements =
        static_cast<int64_t>(std::min(cells, 1e12)) + output.local_box().shape[1];
    windows.for_each_tile(elements * item_size(dtype), kLeastPositionsPerTile, fn);
  }

  // Returns this rank's share of the bias, to add to its part of `result`.
  static Tensor offsets_for(const ShardTensor& bias, const ShardSpec& result) {
    if (!bias.defined()) return {};
    SpecBuilder builder(result);
    for (const int dim : builder.dims_but(1)) builder.unshard(dim, Replicate());
    Tensor offsets = reshard_if_needed(bias, builder.rearrange({1}).spec()).local();
    while (offsets.ndim() < result.shape().size() - 1) offsets = unsqueezed(offsets, 1);
    return offsets;
  }

  ShardSpec input;
  ShardSpec weight;
  ShardSpec output;
  std::vector<WindowGeometry> geometries;
  int64_t groups;
  Edge edge;
};

// Returns the result's number of channels.
int64_t checked_channels(const Shape& x, const Shape& weight, int64_t groups, bool is_transposed) {
  if (groups < 1)
    throw_invalid_argument("there are %d groups, and there has to be at least one", groups);
  if (x[1] % groups != 0)
    throw_invalid_argument("the input's %d channels are not divisible by %d groups", x[1], groups);
  if (!is_transposed && weight[0] % groups != 0)
    throw_invalid_argument("the weight's %d output channels are not divisible by %d groups",
                           weight[0], groups);
  const int dim = is_transposed ? 0 : 1;
  if (const int64_t wanted = is_transposed ? x[1] : x[1] / groups; weight[dim] != wanted) {
    throw_invalid_argument(
        "for %d input channels in %d groups, dimension %d of the weight has to be %d, not %d", x[1],
        groups, dim, wanted, weight[dim]);
  }
  return is_transposed ? weight[1] * groups : weight[0];
}

// Returns the sharding rule as if the result had the input's extents in space. Groups keep their
// channels together.
ShardingRule rule_for(int dims, int64_t groups, int64_t channels, bool is_transposed) {
  const std::string space = std::string("xyz").substr(0, dims);
  const std::string weight = groups > 1 ? "pq" : is_transposed ? "co" : "oc";
  ShardingRule rule({"nc" + space, weight + std::string("ijk").substr(0, dims)}, "no" + space);
  return groups > 1 ? rule.with_extent('o', channels).keeps_whole('o') : rule.reduces('c');
}

int64_t transposed_extent(const WindowGeometry& geometry, int64_t extent, int64_t added, int dim) {
  if (added >= std::max(geometry.stride, geometry.dilation)) {
    throw_invalid_argument(
        "the output padding %d is not less than the stride %d or the dilation %d", added,
        geometry.stride, geometry.dilation);
  }
  if (extent == 0 || extent > kEnd / 4 / geometry.stride)
    throw_invalid_argument("dimension %d cannot be %d with a stride of %d", dim, extent,
                           geometry.stride);
  const int64_t result = geometry.positions_for({0, extent}).end - geometry.padding.after + added;
  if (result < 1) {
    throw_invalid_argument("the padding of %d and %d leaves %d cells in dimension %d",
                           geometry.padding.before, geometry.padding.after, result, dim);
  }
  return result;
}

void check_edge(const Edge& edge, const ShardTensor& x, bool is_transposed) {
  if (edge.kind == Edge::Kind::kKeep) throw_invalid_argument("Keep() is an edge for halos only");
  edge.value.to(x.dtype(), operation());
  if (is_transposed && edge.value.to<std::complex<double>>(operation()) != 0.0)
    throw_invalid_argument("a constant edge has to be 0, not %s", to_string(edge.value));
  for (int dim = 2; dim < x.ndim() && edge.kind != Edge::Kind::kConstant; ++dim) {
    if (x.shape()[dim] == 0) throw_invalid_argument("dimension %d has nothing to repeat", dim);
  }
}

Convolver convolver_for(const ShardTensor& x, const ShardTensor& weight, const ShardTensor& bias,
                        const ConvTransposeOptions& options, bool is_transposed) {
  const int dims = x.ndim() - 2;
  const int64_t channels =
      checked_channels(x.shape(), weight.shape(), options.groups, is_transposed);
  if (bias.defined() && bias.shape() != Shape{channels})
    throw_invalid_argument("the bias has to have the shape [%d]", channels);
  check_edge(options.edge, x, is_transposed);
  const std::vector<WindowGeometry> geometries =
      checked_geometries(without_dim(without_dim(weight.shape(), 0), 0), options.stride,
                         options.padding, options.dilation);
  const Shape added = per_dimension("output padding", options.output_padding, dims, 0);
  const std::vector<ShardSpec> specs =
      solved_specs(rule_for(dims, options.groups, channels, is_transposed), std::array{x, weight});
  SpecBuilder result(specs[2]);
  for (int dim = 2; dim < x.ndim(); ++dim) {
    const WindowGeometry& geometry = geometries[dim - 2];
    move_cuts(result, dim,
              is_transposed ? transposed_extent(geometry, x.shape()[dim], added[dim - 2], dim)
                            : geometry.count(x.shape(), dim),
              [&](int64_t cut) {
                return is_transposed ? geometry.centre_of(cut) : geometry.first_from(cut);
              });
  }
  Convolver convolver = {specs[0],   specs[1],       result.partial_to_replicate().spec(),
                         geometries, options.groups, options.edge};
  if (is_transposed) std::swap(convolver.input, convolver.output);
  return convolver;
}

// The sum of output * weight * input over all windows is linear in each of these three sides. This
// primitive makes one side from the other two, as that sum's derivative, so its own derivatives are
// such primitives too. Its inputs are the three sides, with its own left out, and a bias or none.
class ConvolutionSide final : public Primitive {
 public:
  static constexpr int kInput = 0;
  static constexpr int kWeight = 1;
  static constexpr int kOutput = 2;
  static constexpr int kBias = 3;

  ConvolutionSide(Convolver convolver, int side) : convolver_(std::move(convolver)), side_(side) {}

  uint64_t hash() const override {
    Hash windows;
    for (const WindowGeometry& geometry : convolver_.geometries) {
      const auto [before, after] = geometry.padding;
      windows.add(geometry.stride).add(geometry.dilation).add(before).add(after);
    }
    return hash_of("ConvolutionSide", side_, windows.value(), convolver_.groups,
                   convolver_.edge.kind, convolver_.edge.value);
  }

  Tensors evaluate(Inputs in) const override {
    const auto made =
        convolver_.run(pass_for(side_), {in[kInput], in[kWeight], in[kOutput]}, in[kBias]);
    return {side_ == kInput ? made.input : side_ == kWeight ? made.weight : made.output};
  }

  // Each input side is needed only for the gradient of the other one.
  bool saves_input(int input, WantedInputs wanted) const override {
    return input != kBias && input != side_ && wanted[third_side(input)];
  }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& gradient = context.gradient();
    std::array<ShardTensor, 4> sides;
    for (int side = 0; side < kBias; ++side) {
      if (side == side_) {
        sides[side] = gradient;
      } else if (context.wants(third_side(side))) {
        sides[side] = conjugated(context.inputs[side]);
      }
    }
    // A constant edge belongs to the input, so it is conjugated with that, or is 0 for a gradient.
    Convolver convolver = convolver_;
    Scalar& beyond = convolver.edge.value;
    if (side_ == kInput) beyond = 0;
    if (is_complex(beyond.dtype()))
      beyond = std::conj(beyond.to<std::complex<double>>(operation()));

    const int other_end = side_ == kOutput ? kInput : kOutput;
    const bool shares_tiles = !context.is_differentiated && side_ != kWeight &&
                              context.wants(kWeight) && context.wants(other_end);
    Tensors gradients;
    if (shares_tiles) {
      gradients = run_gradient_kernels(context, [&]() -> Tensors {
        const auto made = convolver.run(pass_for(other_end), {sides[0], sides[1], sides[2]});
        return {made.input, made.weight, made.output, {}};
      });
    } else {
      gradients = context.for_each_wanted([&](int side) {
        if (side == kBias) return ShardTensor();
        std::array<ShardTensor, 4> others = sides;
        others[side] = {};
        return dispatch(ConvolutionSide(convolver, side), others);
      });
    }
    if (context.wants(kBias))
      gradients[kBias] = sum(gradient, SpecBuilder(gradient.spec()).dims_but(1));
    return gradients;
  }

  Tensors jvp(const ForwardContext& context) const override {
    return sum_over_tangents(context, [&](int side) {
      ShardTensor tangent = context.tangents[side];
      if (side == kBias) {
        while (tangent.ndim() < context.outputs[0].ndim() - 1) tangent = unsqueeze(tangent, 1);
        return tangent;
      }
      std::array<ShardTensor, 4> sides = {
          context.inputs[0], context.inputs[1], context.inputs[2], {}};
      sides[side] = tangent;
      Convolver convolver = convolver_;
      if (side == kInput) convolver.edge.value = 0;
      return dispatch(ConvolutionSide(convolver, side_), sides);
    });
  }

 private:
  static ConvolutionPass pass_for(int side) {
    using enum ConvolutionPass;
    return side == kInput ? kToInput : side == kWeight ? kToWeight : kForward;
  }

  // Returns the side that is neither `side` nor the one that this primitive makes.
  int third_side(int side) const { return kInput + kWeight + kOutput - side_ - side; }

  Convolver convolver_;
  int side_;
};

// A transposed convolution makes the input of an ordinary one from its output.
ShardTensor convolve_batch(const ShardTensor& x, const ShardTensor& weight, const ShardTensor& bias,
                           const ConvTransposeOptions& options, bool is_transposed) {
  const Convolver convolver = convolver_for(x, weight, bias, options, is_transposed);
  std::array<ShardTensor, 4> sides;
  sides[is_transposed ? ConvolutionSide::kOutput : ConvolutionSide::kInput] =
      reshard_if_needed(x, is_transposed ? convolver.output : convolver.input);
  sides[ConvolutionSide::kWeight] = reshard_if_needed(weight, convolver.weight);
  sides[ConvolutionSide::kBias] = bias;
  const int made = is_transposed ? ConvolutionSide::kInput : ConvolutionSide::kOutput;
  return dispatch(ConvolutionSide(convolver, made), sides);
}

ShardTensor convolve(const char* name, const Operand& x, const Operand& weight, const Operand& bias,
                     const ConvTransposeOptions& options, bool is_transposed) {
  const SomeOperands operands(name, {x, weight}, {bias});
  const OperatorCall call(name, operands.given);
  const int ndim = operands[1].ndim();
  const bool lacks_batch = operands[0].ndim() == ndim - 1;
  if (ndim < 3 || ndim > 5 || (operands[0].ndim() != ndim && !lacks_batch))
    throw_invalid_argument(
        "the weight has to have 3 to 5 dimensions, and the input as many, or one fewer with no "
        "batch");
  const DType dtype = result_type(operands.given);
  if (dtype == DType::kBool) throw_invalid_argument("it is not defined for bools");
  const auto working = [&](int index) {
    return operands[index].defined() ? converted_to(operands[index], at_least_single(dtype))
                                     : ShardTensor();
  };
  const ShardTensor input = lacks_batch ? unsqueeze(working(0), 0) : working(0);
  const ShardTensor weights = working(1);
  const ShardTensor result =
      converted_to(convolve_batch(input, weights, working(2), options, is_transposed), dtype);
  return lacks_batch ? squeeze(result, 0) : result;
}

}  // namespace

ShardTensor conv(const Operand& x, const Operand& weight, const ConvOptions& options) {
  return conv(x, weight, ShardTensor(), options);
}

ShardTensor conv(const Operand& x, const Operand& weight, const Operand& bias,
                 const ConvOptions& options) {
  return convolve("conv", x, weight, bias,
                  {options.stride, options.padding, options.dilation, options.groups, options.edge},
                  /*is_transposed=*/false);
}

ShardTensor conv_transpose(const Operand& x, const Operand& weight,
                           const ConvTransposeOptions& options) {
  return conv_transpose(x, weight, ShardTensor(), options);
}

ShardTensor conv_transpose(const Operand& x, const Operand& weight, const Operand& bias,
                           const ConvTransposeOptions& options) {
  return convolve("conv_transpose", x, weight, bias, options, /*is_transposed=*/true);
}

}  // namespace shardtensor
