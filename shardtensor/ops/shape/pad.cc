#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shape/flip.h"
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

class Padding {
 public:
  Padding(const Shape& shape, const PerDimension<int64_t>& width, Edge::Kind kind)
      : shape_(shape), width_(width), kind_(kind) {}

  // Returns the view of a padded tensor that has all of the dimensions up to `dim`, and the
  // interior of the rest.
  ShardTensor upto(const ShardTensor& padded, int dim) const {
    View view(padded.shape());
    for (int later = dim + 1; later < shape_.size(); ++later)
      view.narrow(later, width_[later].before, shape_[later]);
    return apply_view(padded, view);
  }

  uint64_t hash() const {
    Hash hash = Hash().add(kind_);
    for (const Sides<int64_t>& sides : width_) hash.add(sides.before).add(sides.after);
    return hash.value();
  }

  const PerDimension<int64_t>& width() const { return width_; }
  Edge::Kind kind() const { return kind_; }

  std::vector<Border> borders() const {
    std::vector<Border> all;
    for (int dim = 0; dim < shape_.size(); ++dim) {
      const int64_t before = width_[dim].before;
      for (auto [position, end] : {std::pair<int64_t, int64_t>(-before, 0),
                                   {shape_[dim], shape_[dim] + width_[dim].after}}) {
        while (position < end) {
          Image image = kind_ == Edge::Kind::kConstant ? Image{0, 0, end - position}
                                                       : image_of(position, shape_[dim], kind_);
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

  // Returns the map from the indices of the padded tensor to those that they repeat. It leaves out
  // a constant border.
  IndexMap map() const {
    IndexMap map = IndexMap::identity(shape_);
    for (int dim = 0; dim < shape_.size(); ++dim)
      map.dims[dim].runs = {{width_[dim].before, width_[dim].before + shape_[dim], 0, 1}};
    if (kind_ == Edge::Kind::kConstant) return map;
    for (const auto& [dim, start, image] : borders()) {
      map.dims[dim].runs.push_back(
          {start, start + image.length, image.source - width_[dim].before, image.step});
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
  PerDimension<int64_t> width_;
  Edge::Kind kind_;
};

ShardSpec padded_spec(const ShardTensor& x, const PerDimension<int64_t>& width, Edge::Kind kind) {
  if (std::ssize(width) != x.ndim())
    throw_invalid_argument("there are %d widths, and there has to be one per dimension",
                           width.size());
  if (kind == Edge::Kind::kKeep) throw_invalid_argument("Keep() is an edge for halos only");
  SpecBuilder builder(resolved_spec(x));
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const auto [before, after] = width[dim];
    if (std::min(before, after) < 0 || std::max(before, after) > kEnd / 4)
      throw_invalid_argument("the widths %d and %d are not both from 0 to 2^61", before, after);
    if (before + after > 0 && builder.shape[dim] == 0 && kind != Edge::Kind::kConstant)
      throw_invalid_argument("dimension %d has nothing to repeat", dim);
    builder.shape[dim] += before + after;
    if (builder.lengths[dim].empty()) continue;
    builder.lengths[dim].front() += before;
    builder.lengths[dim].back() += after;
  }
  return builder.spec();
}

class Pad final : public Primitive {
 public:
  // `value` fills a constant edge.
  Pad(Padding padding, const Scalar& value) : padding_(std::move(padding)), value_(value) {}

  uint64_t hash() const override { return hash_of("Pad", padding_, value_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    const ShardTensor result =
        allocate(operation(), padded_spec(x, padding_.width(), padding_.kind()), x.dtype());
    write(padding_.upto(result, -1), x);
    for (const Border& border : padding_.borders()) {
      const ShardTensor filled = padding_.upto(result, border.dim);
      const ShardTensor cells = border.cells(filled);
      if (is_constant()) {
        cells.local().fill(value_);
      } else if (border.image.step < 0) {
        write_flipped(cells, border.sources(filled), {border.dim});
      } else {
        write(cells, border.image.step > 0
                         ? border.sources(filled)
                         : stretched(border.sources(filled), border.dim, border.image.length));
      }
    }
    return {result};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    const ShardSpec spec = padded_spec(inputs[0], padding_.width(), padding_.kind());
    check_shape(operation(), spec.shape(), item_size(inputs[0].dtype()));
    const ExpressionId x = evaluator.read(inputs[0]);
    return {evaluator.result(
        is_constant() ? graph.overlay(graph.number(value_.to(inputs[0].dtype(), operation()), spec),
                                      x, padding_.map(), spec)
                      : graph.gather(x, padding_.map(), spec))};
  }

  Tensors vjp(const BackwardContext& context) const override;

  Tensors jvp(const ForwardContext& context) const override {
    return {dispatch(Pad(padding_, 0), context.tangent())};
  }

 private:
  bool is_constant() const { return padding_.kind() == Edge::Kind::kConstant; }

  Padding padding_;
  Scalar value_;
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
    return {dispatch(Pad(padding_, 0), context.gradient())};
  }

 private:
  Padding padding_;
};

Tensors Pad::vjp(const BackwardContext& context) const {
  const ShardTensor& gradient = context.gradient();
  return {is_constant() ? padding_.upto(gradient, -1) : dispatch(Unpad(padding_), gradient)};
}

}  // namespace

ShardTensor pad(const ShardTensor& x, const PerDimension<int64_t>& width, const Edge& edge) {
  const OperatorCall call("pad", x);
  const Scalar value = edge.value.to(x.dtype(), call.name());
  return dispatch(Pad(Padding(x.shape(), width, edge.kind), value), x);
}

}  // namespace shardtensor
