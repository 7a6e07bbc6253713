#include "shardtensor/core/view.h"

#include <algorithm>
#include <numeric>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {
namespace {

// Returns how many of the view's indices along a dimension of the base come before `index`.
int64_t count_before(const View& view, int dim, int64_t index) {
  return std::min(ceil_div(std::max<int64_t>(index - view.starts[dim], 0), view.steps[dim]),
                  view.counts[dim]);
}

// Returns this rank's shard of the view. It is undefined if this rank lacks the index of a dropped
// dimension.
Tensor local_view(const ShardTensor& x, const View& view, const Shape& shape) {
  const Tensor& local = x.shared_state()->local;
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

struct ViewLayout {
  std::shared_ptr<const Layout> layout;
  std::vector<int64_t> holders;
};

ViewLayout layout_of_view(const ShardTensor& x, const View& view) {
  const TensorState& source = *x.shared_state();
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
  const ShardSpec spec = builder.spec();
  if (!has_partial(spec)) holders = {};
  return {std::make_shared<const Layout>(spec.layout()), {holders.begin(), holders.end()}};
}

ShardTensor view_of_values(const ShardTensor& x, const View& view) {
  // A stencil takes the same slices at every step, and their layouts are most of their cost.
  constexpr size_t kMostCachedViews = 512;
  thread_local LruCache<HashKey, ViewLayout> cache(kMostCachedViews);
  const TensorState& source = x.state(operation());
  const Hash key = Hash()
                       .add(source.layout().hash())
                       .add(view.hash())
                       .add_all(view.shape)
                       .add_all(source.holders);
  const ViewLayout& known = cache.get({key.value()}, [&] { return layout_of_view(x, view); });

  auto made = std::make_shared<TensorState>(ShardSpec(x.mesh(), known.layout), Tensor());
  TensorState& state = *made;
  state.holders = known.holders;
  const Shape shape = state.spec.local_box().shape;
  state.local = local_view(x, view, shape);
  if (!state.local.defined()) {
    state.local =
        allocate_local(operation(), source.mesh().members.get(), shape, x.dtype(), x.device());
    fill_with_identity(state.local, state.spec);
  }
  state.shared = source.shared_storage();
  return ShardTensor(std::move(made));
}

// Undoes the rearrangement of `view`, for a tensor of its shape.
ShardTensor with_dims_of_base(const ShardTensor& x, const View& view) {
  if (view.sources == View(view.counts).sources) return x;
  std::vector<int> inverse(view.counts.size(), SpecBuilder::kNew);
  for (int dim = 0; dim < view.shape.size(); ++dim) {
    if (view.sources[dim] != SpecBuilder::kNew) inverse[view.sources[dim]] = dim;
  }
  return apply_view(x, View(view.shape).rearrange(inverse));
}

class TakeView final : public LinearPrimitive {
 public:
  TakeView(View view, const Shape& base)
      : LinearPrimitive(Effect::kView),
        view_(std::move(view)),
        has_all_elements_(view_.counts == base && view_.shape.numel() != 0) {}

  uint64_t hash() const override { return view_.hash(); }
  Tensors evaluate(Inputs inputs) const override { return {view_of_values(inputs[0], view_)}; }
  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    Tensors results = evaluate(inputs);
    evaluator.note_view(results[0], inputs[0], view_);
    return results;
  }

  std::span<const View> parts_taken() const override {
    return {&view_, has_all_elements_ ? 0U : 1U};
  }
  Tensors vjp(const BackwardContext& context) const override {
    return {with_dims_of_base(context.gradient(), view_)};
  }

 private:
  View view_;
  bool has_all_elements_;
};

class ScatterViews final : public LinearPrimitive {
 public:
  ScatterViews(ShardSpec spec, DType dtype, std::vector<View> views)
      : spec_(std::move(spec)), dtype_(dtype), views_(std::move(views)) {}

  uint64_t hash() const override { return hash_of("ScatterViews", views_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor total = zeros(spec_, dtype_);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (inputs[index].shape().numel() == 0) continue;
      const ShardTensor place = view_of_values(total, views_[index]);
      if (index == 0) {
        write(place, inputs[index]);
      } else {
        const Tensor& sums = place.local();
        apply(Function::kAdd, dtype_, sums, {sums, local_for(inputs[index], place.spec())});
      }
    }
    return {total};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    if (std::ranges::any_of(views_, &View::has_steps))
      return refused(evaluator, "a slice has a step");
    ExpressionId total = kRefused;
    for (size_t index = 0; index < inputs.size(); ++index) {
      const ExpressionId term =
          graph.overlay(kZeros, graph.cast(evaluator.read(inputs[index]), dtype_),
                        views_[index].inverse_map(), spec_);
      total = index == 0 ? term : graph.apply(Function::kAdd, dtype_, {total, term});
    }
    return {evaluator.result(total)};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return context.for_each_wanted(
        [&](int input) { return apply_view(context.gradient(), views_[input]); });
  }

 private:
  ShardSpec spec_;
  DType dtype_;
  std::vector<View> views_;
};

void note_node_of_base(const TensorState& view) {
  const std::shared_ptr<Node>& node = view.view_of->base.shared_state()->grad_edge.node;
  view.base_serial = node != nullptr ? node->serial : 0;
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

View View::window() const {
  View plain = *this;
  plain.sources = View(counts).sources;
  plain.shape = counts;
  return plain;
}

bool View::has_steps() const { return std::ranges::count(steps, 1) != steps.size(); }

IndexMap View::map() const {
  IndexMap map = {{}, starts};
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int source = sources[dim];
    if (source == SpecBuilder::kNew) {
      map.dims.push_back({IndexMap::kNoDim, {{0, shape[dim], 0, 0}}});
    } else {
      map.dims.push_back({source, {{0, shape[dim], starts[source], steps[source]}}});
      map.fixed[source] = 0;
    }
  }
  return map;
}

IndexMap View::inverse_map() const {
  IndexMap map = {{}, Shape::filled(shape.size(), 0)};
  for (int dim = 0; dim < starts.size(); ++dim) {
    const auto own = std::ranges::find(sources, dim);
    const bool is_kept = own != sources.end();
    map.dims.push_back({is_kept ? static_cast<int>(own - sources.begin()) : IndexMap::kNoDim,
                        {{starts[dim], starts[dim] + counts[dim], 0, is_kept ? 1 : 0}}});
  }
  return map;
}

uint64_t View::hash() const { return hash_of("View", starts, steps, counts, sources); }

ShardTensor apply_view(const ShardTensor& x, const View& view) {
  ShardTensor result = dispatch(TakeView(view, x.shape()), x);
  const TensorState& source = *x.shared_state();
  const TensorState& state = *result.shared_state();
  const bool follows = thread_context.is_recording || thread_context.tangent_level != nullptr;
  state.is_view_under_no_grad = !follows || source.is_view_under_no_grad;
  if (!is_inexact(x.dtype())) return result;
  const std::shared_ptr<const ViewOf>& inner = source.view_of;
  if (!follows) {
    const std::shared_ptr<const TensorState>& root =
        (inner != nullptr ? inner->base : x).shared_state();
    state.unfollowed_base = root->unfollowed_base;
    if (state.unfollowed_base.expired()) state.unfollowed_base = root;
    state.unfollowed_since = nodes_made_so_far();
    return result;
  }
  state.view_of = std::make_shared<const ViewOf>(
      inner != nullptr ? ViewOf{inner->base, inner->view.then(view), inner->replications}
                       : ViewOf{x, view, source.replications});
  note_node_of_base(state);
  return result;
}

void record_view_of_base(const ShardTensor& view) {
  const TensorState& state = *view.shared_state();
  const ShardTensor& base = state.view_of->base;
  record(std::make_shared<const TakeView>(state.view_of->view, base.shape()), {&base, 1},
         {&view, 1}, thread_context.evaluator);
  note_node_of_base(state);
}

ShardTensor scatter_views(const ShardSpec& spec, DType dtype, std::span<const View> views,
                          std::span<const ShardTensor> parts) {
  std::vector<View> windows;
  Tensors terms;
  for (size_t index = 0; index < views.size(); ++index) {
    const bool is_empty = views[index].shape.numel() == 0;
    // An empty view may have lost the dimension that makes it so.
    windows.push_back(is_empty ? views[index] : views[index].window());
    terms.push_back(is_empty ? parts[index] : with_dims_of_base(parts[index], views[index]));
  }
  return dispatch(ScatterViews(spec, dtype, std::move(windows)), terms);
}

}  // namespace shardtensor::internal
