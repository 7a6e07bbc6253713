#include "shardtensor/core/view.h"

#include <algorithm>
#include <numeric>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {
namespace {

// How many of the view's indices along a dimension of the base come before `index`.
int64_t count_before(const View& view, int dim, int64_t index) {
  return std::min(ceil_div(std::max<int64_t>(index - view.starts[dim], 0), view.steps[dim]),
                  view.counts[dim]);
}

// Undefined if this rank lacks the index of a dropped dimension.
Tensor local_view(const ShardTensor& x, const View& view, const Shape& shape) {
  const Tensor& local = x.local();
  if (!x.mesh().is_member() || shape.numel() == 0)
    return local.restrided(x.dtype(), shape, compact_strides(shape), 0);
  const Box box = x.local_box();
  int64_t offset = local.storage_offset();
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const int64_t first = count_before(view, dim, box.offset[dim]);
    if (first == count_before(view, dim, box.offset[dim] + box.shape[dim])) return {};
    offset += (view.starts[dim] + first * view.steps[dim] - box.offset[dim]) * local.strides()[dim];
  }
  Shape strides = shape;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    const int source = view.sources[dim];
    const int64_t compact = dim + 1 < shape.size() ? shape[dim + 1] * strides[dim + 1] : 1;
    strides[dim] =
        source == SpecBuilder::kNew ? compact : local.strides()[source] * view.steps[source];
  }
  return local.restrided(x.dtype(), shape, strides, offset);
}

}  // namespace

View::View(const Shape& base)
    : starts(Shape::filled(base.size(), 0)),
      steps(Shape::filled(base.size(), 1)),
      counts(base),
      sources(base.size()),
      shape(base) {
  std::iota(sources.begin(), sources.end(), 0);
}

View& View::narrow(int dim, int64_t start, int64_t count, int64_t step) {
  shape[dim] = count;
  if (const int source = sources[dim]; source != SpecBuilder::kNew) {
    if (count > 0) starts[source] += start * steps[source];
    steps[source] = count > 1 ? steps[source] * step : 1;
    counts[source] = count;
  }
  return *this;
}

View& View::rearrange(const std::vector<int>& old_dims) {
  std::vector<int> new_sources;
  Shape extents;
  for (const int dim : old_dims) {
    new_sources.push_back(dim == SpecBuilder::kNew ? dim : sources[dim]);
    extents.push_back(dim == SpecBuilder::kNew ? 1 : shape[dim]);
  }
  sources = std::move(new_sources);
  shape = extents;
  return *this;
}

View View::then(const View& outer) const {
  View both = *this;
  for (int dim = 0; dim < shape.size(); ++dim)
    both.narrow(dim, outer.starts[dim], outer.counts[dim], outer.steps[dim]);
  both.rearrange(outer.sources).shape = outer.shape;
  return both;
}

ShardTensor apply_view(const ShardTensor& x, const View& view) {
  const TensorState& source = x.state(operation());
  const Layout& layout = source.layout();
  const auto partial = std::ranges::find_if(x.placements(), &Placement::is_partial);
  SpecBuilder builder(x.spec());
  Coordinate holders =
      source.holders.empty() ? Shape::filled(layout.topology().axes(), 0) : Shape(source.holders);
  for (int dim = 0; dim < x.ndim(); ++dim) {
    builder.shape[dim] = view.counts[dim];
    const CutPoints points = layout.cut_points(dim);
    for (size_t piece = 0; piece < builder.lengths[dim].size(); ++piece) {
      builder.lengths[dim][piece] =
          count_before(view, dim, points[piece + 1]) - count_before(view, dim, points[piece]);
    }
    if (std::ranges::count(view.sources, dim) != 0) continue;
    layout.move_to_piece(dim, layout.piece_holding(dim, view.starts[dim]), holders);
    builder.unshard(dim, partial != x.placements().end() ? *partial : Partial());
  }
  builder.rearrange(view.sources).shape = view.shape;

  TensorState state(builder.spec(), {});
  if (has_partial(state.spec)) state.holders.assign(holders.begin(), holders.end());
  const Shape shape = state.spec.local_box().shape;
  state.local = local_view(x, view, shape);
  if (!state.local.defined()) {
    state.local =
        allocate_local(operation(), source.mesh().members.get(), shape, x.dtype(), x.device());
    fill_with_identity(state.local, state.spec);
  }
  state.shared = source.storage().shared_from_this();
  return ShardTensor(std::make_shared<TensorState>(std::move(state)));
}

ShardTensor view_with_gradient(const ShardTensor& x, const View& view) {
  ShardTensor result = apply_view(x, view);
  result.state(operation()).is_view_under_no_grad =
      !is_recording() || x.state(operation()).is_view_under_no_grad;
  if (!is_recording() || !is_inexact(x.dtype())) return result;
  const std::shared_ptr<const ViewOf>& inner = x.state(operation()).view_of;
  result.state(operation()).view_of = std::make_shared<const ViewOf>(
      inner != nullptr ? ViewOf{inner->base, inner->view.then(view), inner->replications}
                       : ViewOf{x, view, x.state(operation()).replications});
  return result;
}

ShardTensor gradient_of_base(const ShardSpec& spec, const View& view, const ShardTensor& gradient) {
  if (view.counts == spec.shape() && view.shape.numel() != 0) {
    std::vector<int> inverse(view.counts.size(), SpecBuilder::kNew);
    for (int dim = 0; dim < view.shape.size(); ++dim) {
      if (view.sources[dim] != SpecBuilder::kNew) inverse[view.sources[dim]] = dim;
    }
    return apply_view(gradient, View(view.shape).rearrange(inverse));
  }
  ShardTensor result = zeros(without_partial(spec), gradient.dtype());
  write(apply_view(result, view), gradient);
  return result;
}

}  // namespace shardtensor::internal
