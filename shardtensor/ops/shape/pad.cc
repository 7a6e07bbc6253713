#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shape/flip.h"
#include "shardtensor/ops/shape/wall_steps.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/planner/routes/halo_plan.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Repeats the only index of `x` along `dim` `count` times, on the rank that holds it and without a
// copy.
ShardTensor stretched(const ShardTensor& x, int dim, int64_t count) {
  SpecBuilder builder(x.spec());
  for (int64_t& length : builder.lengths[dim]) length *= count;
  builder.shape[dim] = count;
  const ShardSpec spec = builder.spec();
  return wrap(spec, expanded(x.local(), spec.local_box().shape));
}

// Describes cells of a padded dimension that repeat other cells, starting at `image.source` and
// moving by `image.step`.
struct Border {
  int dim;
  int64_t start;
  Image image;

  ShardTensor cells(const ShardTensor& padded) const {
    return window(padded, dim, start, image.length);
  }
  ShardTensor sources(const ShardTensor& padded) const {
    return window(padded, dim, image.source - (image.step < 0 ? image.length - 1 : 0),
                  image.step == 0 ? 1 : image.length);
  }
};

// Describes the cells beyond a constant edge.
struct ConstantBorder {
  int dim;
  Range range;
  Scalar value;
};

// A padding fills each border with a constant or with copies of cells. Beyond a wall, those are the
// plain mirror images.
class Padding {
 public:
  Padding(const Shape& shape, HaloOptions options) : shape_(shape), options_(std::move(options)) {
    for (Sides<Edge>& edges : options_.boundary) edges.before.values = edges.after.values = nullptr;
  }

  // Returns the padding of a derivative.
  Padding linear_part() const { return {shape_, without_constants(options_)}; }

  // Returns the view of a padded tensor that has all of the dimensions up to `dim`, and the
  // interior of the rest.
  ShardTensor upto(const ShardTensor& padded, int dim) const {
    View view(padded.shape());
    for (int later = dim + 1; later < shape_.size(); ++later)
      view.narrow(later, width()[later].before, shape_[later]);
    return apply_view(padded, view);
  }

  uint64_t hash() const {
    Hash hash;
    for (int dim = 0; dim < shape_.size(); ++dim) {
      hash.add(width()[dim].before).add(width()[dim].after);
      for (const Edge* edge : {&options_.boundary[dim].before, &options_.boundary[dim].after})
        hash.add(hash_of("Edge", edge->kind, edge->centering, edge->value));
    }
    return hash.value();
  }

  const PerDimension<int64_t>& width() const { return options_.width; }

  std::vector<Border> borders() const {
    std::vector<Border> all;
    for (int dim = 0; dim < shape_.size(); ++dim) {
      const int64_t before = width()[dim].before;
      const Sides<Edge>& edges = options_.boundary[dim];
      const Range range =
          repeated_part({-before, shape_[dim] + width()[dim].after}, shape_[dim], edges);
      for (auto [position, end] : {Range{range.begin, 0}, {shape_[dim], range.end}}) {
        while (position < end) {
          Image image = image_of(position, shape_[dim], edges);
          image.length = std::min(
              {image.length, end - position, image.step > 0 ? shape_[dim] - image.source : kEnd});
          image.source += before;
          all.push_back({dim, position + before, image});
          position += image.length;
        }
      }
    }
    return all;
  }

  // Where these borders meet, the later one wins.
  std::vector<ConstantBorder> constant_borders() const {
    std::vector<ConstantBorder> all;
    for (int dim = 0; dim < shape_.size(); ++dim) {
      const auto add = [&](const Edge& edge, int64_t start, int64_t length) {
        if (edge.kind == Edge::Kind::kConstant && length > 0)
          all.push_back({dim, {start, start + length}, edge.value});
      };
      add(options_.boundary[dim].before, 0, width()[dim].before);
      add(options_.boundary[dim].after, width()[dim].before + shape_[dim], width()[dim].after);
    }
    return all;
  }

  // Returns the map from the indices of the padded tensor to those that they repeat. It leaves out
  // the constant borders.
  IndexMap map() const {
    IndexMap map = IndexMap::identity(shape_);
    for (int dim = 0; dim < shape_.size(); ++dim)
      map.dims[dim].runs = {{width()[dim].before, width()[dim].before + shape_[dim], 0, 1}};
    for (const auto& [dim, start, image] : borders()) {
      map.dims[dim].runs.push_back(
          {start, start + image.length, image.source - width()[dim].before, image.step});
    }
    for (IndexMap::Dim& dim : map.dims) std::ranges::sort(dim.runs, {}, &IndexRun::begin);
    return map;
  }

  // This is the adjoint of filling the borders. Halves are summed in float32, in a tensor of which
  // only the borders and their sources are ever set.
  void add_borders_to_sources(const ShardTensor& padded) const {
    const std::vector<Border> all = borders();
    const bool is_widened = is_half(padded.dtype());
    const ShardTensor sums =
        is_widened ? allocate(operation(), padded.spec(), DType::kFloat32) : padded;
    if (is_widened) {
      for (const Border& border : all) {
        const ShardTensor to = upto(sums, border.dim);
        const ShardTensor from = upto(padded, border.dim);
        write(border.cells(to), border.cells(from));
        write(border.sources(to), border.sources(from));
      }
    }
    for (auto border = all.rbegin(); border != all.rend(); ++border) {
      const ShardTensor filled = upto(sums, border->dim);
      const ShardTensor cells = border->cells(filled);
      const int64_t step = border->image.step;
      border->sources(filled) += step > 0   ? cells
                                 : step < 0 ? flip(cells, border->dim)
                                            : sum(cells, border->dim, {.keepdims = true});
    }
    if (!is_widened) return;
    for (const Border& border : all)
      write(border.sources(upto(padded, border.dim)), border.sources(upto(sums, border.dim)));
  }

 private:
  Shape shape_;
  HaloOptions options_;
};

// Returns the options with numbers of the dtype of `x`.
HaloOptions checked_padding(const ShardTensor& x, HaloOptions options) {
  const bool has_all_widths = std::ssize(options.width) == x.ndim();
  if (!has_all_widths || std::ssize(options.boundary) != x.ndim()) {
    throw_invalid_argument("there are %d %s, and there has to be one per dimension",
                           has_all_widths ? options.boundary.size() : options.width.size(),
                           has_all_widths ? "boundaries" : "widths");
  }
  check_walls(operation(), options, x.spec(), x.dtype());
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const auto [before, after] = options.width[dim];
    if (std::min(before, after) < 0 || std::max(before, after) > kEnd / 4)
      throw_invalid_argument("the widths %d and %d are not both from 0 to 2^61", before, after);
    const auto check_side = [&](Edge& edge, int64_t width) {
      if (edge.kind == Edge::Kind::kKeep)
        throw_invalid_argument("Keep() is an edge for halos only");
      if (width > 0 && x.shape()[dim] == 0 && edge.kind != Edge::Kind::kConstant)
        throw_invalid_argument("dimension %d has nothing to repeat", dim);
      edge.value = edge.value.to(x.dtype(), operation());
    };
    check_side(options.boundary[dim].before, before);
    check_side(options.boundary[dim].after, after);
  }
  return options;
}

ShardSpec padded_spec(const ShardTensor& x, const PerDimension<int64_t>& width) {
  SpecBuilder builder(resolved_spec(x));
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const auto [before, after] = width[dim];
    builder.shape[dim] += before + after;
    if (builder.lengths[dim].empty()) continue;
    builder.lengths[dim].front() += before;
    builder.lengths[dim].back() += after;
  }
  return builder.spec();
}

// Returns an expression that has the constants of the `borders` in their places.
ExpressionId defer_constants(ExpressionGraph& graph, std::span<const ConstantBorder> borders,
                             const ShardSpec& spec, DType dtype) {
  const auto number_of = [&](const ConstantBorder& border) {
    return graph.number(border.value.to(dtype, operation()), spec);
  };
  ExpressionId all = number_of(borders[0]);
  bool is_uniform = true;
  for (const ConstantBorder& border : borders) {
    is_uniform &= hash_of("Constant", border.value) == hash_of("Constant", borders[0].value);
    if (is_uniform) continue;
    IndexMap map = IndexMap::identity(spec.shape());
    map.dims[border.dim].runs = {{border.range.begin, border.range.end, border.range.begin, 1}};
    all = graph.overlay(all, number_of(border), std::move(map), spec);
  }
  return all;
}

class Pad final : public Primitive {
 public:
  explicit Pad(Padding padding) : padding_(std::move(padding)) {}

  uint64_t hash() const override { return hash_of("Pad", padding_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    const ShardTensor result = allocate(operation(), padded_spec(x, padding_.width()), x.dtype());
    write(padding_.upto(result, -1), x);
    for (const Border& border : padding_.borders()) {
      const ShardTensor filled = padding_.upto(result, border.dim);
      const ShardTensor cells = border.cells(filled);
      if (border.image.step < 0) {
        write_flipped(cells, border.sources(filled), {border.dim});
      } else {
        write(cells, border.image.step > 0
                         ? border.sources(filled)
                         : stretched(border.sources(filled), border.dim, border.image.length));
      }
    }
    for (const auto& [dim, range, value] : padding_.constant_borders())
      window(result, dim, range.begin, range.length()).local().fill(value);
    return {result};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    const DType dtype = inputs[0].dtype();
    const ShardSpec spec = padded_spec(inputs[0], padding_.width());
    check_shape(operation(), spec.shape(), item_size(dtype));
    const ExpressionId x = evaluator.read(inputs[0]);
    const std::vector<ConstantBorder> constants = padding_.constant_borders();
    return {evaluator.result(constants.empty()
                                 ? graph.gather(x, padding_.map(), spec)
                                 : graph.overlay(defer_constants(graph, constants, spec, dtype), x,
                                                 padding_.map(), spec))};
  }

  Tensors vjp(const BackwardContext& context) const override;

  Tensors jvp(const ForwardContext& context) const override {
    return {dispatch(Pad(padding_.linear_part()), context.tangent())};
  }

 private:
  Padding padding_;
};

// This primitive is the adjoint of padding with repeated cells. It adds them to their sources, and
// drops them.
class Unpad final : public LinearPrimitive {
 public:
  explicit Unpad(Padding padding) : padding_(std::move(padding)) {}

  uint64_t hash() const override { return hash_of("Unpad", padding_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor total = copy_as(inputs[0], resolved_spec(inputs[0]), inputs[0].dtype());
    padding_.add_borders_to_sources(total);
    const ShardTensor interior = padding_.upto(total, -1);
    return {wrap(interior.spec(), interior.local())};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    constexpr size_t kMostTerms = 32;
    ExpressionGraph& graph = evaluator.graph();
    const DType dtype = inputs[0].dtype();
    // Each of these adds cells of the padded tensor to indices of the interior.
    std::vector<std::pair<int, IndexRun>> terms;
    for (const auto& [dim, start, image] : padding_.borders()) {
      const int64_t first = image.source - padding_.width()[dim].before;
      const int64_t last = image.length - 1;
      if (image.step > 0) terms.push_back({dim, {first, first + image.length, start, 1}});
      if (image.step < 0) terms.push_back({dim, {first - last, first + 1, start + last, -1}});
      for (int64_t cell = 0; image.step == 0 && cell <= last && terms.size() <= kMostTerms; ++cell)
        terms.push_back({dim, {first, first + 1, start + cell, 1}});
    }
    if (terms.size() > kMostTerms) return refused(evaluator, "its borders are wide");
    ExpressionId total = graph.cast(evaluator.read(inputs[0]), at_least_single(dtype));
    for (int dim = inputs[0].ndim() - 1; dim >= 0; --dim) {
      const ShardSpec spec = padding_.upto(inputs[0], dim - 1).spec();
      const ExpressionId padded = total;
      IndexMap map = IndexMap::identity(spec.shape());
      map.dims[dim].runs[0].start = padding_.width()[dim].before;
      total = graph.gather(padded, map, spec);
      for (const auto& [its_dim, run] : terms) {
        if (its_dim != dim) continue;
        map.dims[dim].runs = {run};
        total = graph.apply(Function::kAdd, at_least_single(dtype),
                            {total, graph.overlay(kZeros, padded, map, spec)});
      }
    }
    return {evaluator.result(graph.cast(total, dtype))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(Pad(padding_.linear_part()), context.gradient())};
  }

 private:
  Padding padding_;
};

Tensors Pad::vjp(const BackwardContext& context) const {
  const ShardTensor& gradient = context.gradient();
  return {padding_.borders().empty() ? padding_.upto(gradient, -1)
                                     : dispatch(Unpad(padding_), gradient)};
}

}  // namespace

ShardTensor pad(const ShardTensor& x, const PerDimension<int64_t>& width, const Edge& edge) {
  const OperatorCall call("pad", x);
  return pad(x, width, PerDimension<Edge>(std::vector(x.ndim(), edge)));
}

ShardTensor pad(const ShardTensor& x, const PerDimension<int64_t>& width,
                const PerDimension<Edge>& boundary) {
  const OperatorCall call("pad", x);
  const HaloOptions options = checked_padding(x, {width, boundary});
  ShardTensor padded = dispatch(Pad(Padding(x.shape(), options)), x);
  const std::vector<WallFace> faces = wall_faces(x.shape(), options);
  std::vector<PaddedFace> values;
  for (const WallFace& face : faces) {
    PaddedFace& copies = values.emplace_back();
    for (const HaloOptions& padding : face.paddings)
      copies.push_back(pad(face.values, padding.width, padding.boundary));
  }
  run_wall_steps(padded, wall_steps(x.shape(), options, faces, whole(x.shape())), faces, values);
  return padded;
}

}  // namespace shardtensor
