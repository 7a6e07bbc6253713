// `sort`, `argsort` and `topk` all take the first elements of each line's stable order. If lines
// are cut, the ranks either get whole lines to sort, or sort their own pieces and merge those.

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/ops/ordering.h"
#include "shardtensor/ops/ordering/line_choice.h"
#include "shardtensor/ops/ordering/lines.h"
#include "shardtensor/ops/ordering/peer_merge.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor {

using namespace internal;

namespace {

int64_t longest_piece_along(const Layout& layout, int dim) {
  return std::ranges::max(layout.piece_lengths(dim));
}

TopkResult both_resharded(const TopkResult& tensors, const ShardSpec& spec) {
  return {reshard_if_needed(tensors.values, spec),
          tensors.indices.defined() ? reshard_if_needed(tensors.indices, spec) : ShardTensor()};
}

// The outputs are the values and, if they are wanted, the indices.
class SortedPrefix final : public Primitive {
 public:
  SortedPrefix(ShardSpec source, int dim, int64_t kept, SortOrder order, bool has_indices)
      : source_(std::move(source)),
        dim_(dim),
        kept_(kept),
        order_(order),
        has_indices_(has_indices) {}

  uint64_t hash() const override { return hash_of("SortedPrefix", dim_, kept_, order_); }

  Tensors evaluate(Inputs inputs) const override {
    const TopkResult result = prefix_of(reshard_if_needed(inputs[0], source_));
    if (!has_indices_) return {result.values};
    return {result.values, result.indices};
  }

  int residual_count() const override { return has_indices_ ? 1 : 0; }
  Tensors vjp(const BackwardContext& context) const override {
    return {put_chosen(source_, dim_, context.outputs[1], context.gradient())};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return {take_chosen(source_, dim_, context.outputs[1], context.tangent())};
  }

 private:
  TopkResult prefix_of(const ShardTensor& x) const {
    const Layout& layout = source_.layout();
    const ShardSpec result = spec_of_chosen(source_, dim_, kept_);
    if (result.shape().numel() == 0) {
      return {allocate(operation(), result, x.dtype()),
              allocate(operation(), result, DType::kInt64)};
    }
    TopkResult candidates = {x, {}};
    if (layout.pieces(dim_) == 1) return both_resharded(sort_each_piece(candidates), result);
    permit_row_exchange(source_, dim_);
    const std::optional<Placement> placement = placement_for_whole_lines(result);
    if (!placement) return merge_pieces(x, result);
    if (kept_ < longest_piece_along(layout, dim_)) candidates = sort_each_piece(candidates);
    candidates = both_resharded(
        candidates, SpecBuilder(candidates.values.spec()).unshard(dim_, *placement).spec());
    candidates = sort_each_piece(candidates);
    return both_resharded(candidates, result);
  }

  // Returns a placement under which the axes that cut the lines can hold them whole, if there is
  // one that leaves no rank idle.
  std::optional<Placement> placement_for_whole_lines(const ShardSpec& result) const {
    if (result.layout().pieces(dim_) == 1) return Replicate();
    const SpecBuilder builder(source_);
    std::vector<int> long_dims = builder.dims_but(dim_);
    std::erase_if(long_dims, [&](int other) {
      return builder.shape[other] < builder.pieces(other) * builder.pieces(dim_);
    });
    const std::optional<int> best = builder.best_dim_to_shard(dim_, long_dims);
    return best ? std::optional(Shard(*best)) : std::nullopt;
  }

  // Sorts this rank's piece of each line. Without `indices`, the elements are at their own indices.
  SortLines sort_own_piece(const TopkResult& tensors) const {
    const ShardTensor& values = tensors.values;
    const Box box = values.local_box();
    const SortLines lines = {
        as_words(lines_along(values.local(), dim_)),
        tensors.indices.defined() ? lines_along(tensors.indices.local(), dim_) : Tensor()};
    return sorted_lines(lines, key_order(values.dtype(), order_), std::min(kept_, box.shape[dim_]),
                        has_indices_ ? std::optional(box.offset[dim_]) : std::nullopt);
  }

  TopkResult sort_each_piece(const TopkResult& tensors) const {
    const ShardTensor& values = tensors.values;
    std::vector<int64_t> lengths = values.spec().layout().piece_lengths(dim_);
    int64_t total = 0;
    for (int64_t& length : lengths) {
      length = std::min(length, kept_);
      total += length;
    }
    return as_shards(SpecBuilder(values.spec()).resize(dim_, total, std::move(lengths)).spec(),
                     values.dtype(), [&] { return sort_own_piece(tensors); });
  }

  TopkResult merge_pieces(const ShardTensor& x, const ShardSpec& result) const {
    const Layout& layout = source_.layout();
    return as_shards(result, x.dtype(), [&] {
      int64_t most_lines = 1;
      for (int other = 0; other < x.ndim(); ++other)
        most_lines *= other != dim_ ? longest_piece_along(layout, other) : 1;
      const Peers peers(x.mesh(), cutting_axes(layout, dim_), layout.fingerprint());
      return merge_among_peers(peers, sort_own_piece({x, {}}), x.dtype(),
                               key_order(x.dtype(), order_),
                               starts_of(result.layout().piece_lengths(dim_)), most_lines);
    });
  }

  // Wraps the lines that `make` returns in tensors. Outside the mesh, `make` is not called.
  TopkResult as_shards(const ShardSpec& spec, DType dtype,
                       absl::FunctionRef<SortLines()> make) const {
    const SortLines lines = spec.mesh().is_member() ? make() : SortLines();
    const Shape shape = spec.local_box().shape;
    const auto values = [&] { return from_lines(from_words(lines.words, dtype), shape, dim_); };
    const auto indices = [&] { return from_lines(lines.positions, shape, dim_); };
    return {from_part(spec, dtype, values),
            has_indices_ ? from_part(spec, DType::kInt64, indices) : ShardTensor()};
  }

  ShardSpec source_;
  int dim_;
  int64_t kept_;
  SortOrder order_;
  bool has_indices_;
};

Tensors sorted_prefix(const ShardTensor& x, int dim, int64_t kept, SortOrder order,
                      bool has_indices) {
  require_ordered(x.dtype());
  return dispatch_all(SortedPrefix(resolved_spec(x), dim, kept, order, has_indices), {&x, 1});
}

SortOrder sort_order_of(const SortOptions& options) {
  return options.descending ? SortOrder::kDescending : SortOrder::kAscending;
}

}  // namespace

ShardTensor sort(const ShardTensor& x, int dim, const SortOptions& options) {
  const OperatorCall call("sort", x);
  dim = checked_dim(dim, x.ndim());
  return sorted_prefix(x, dim, x.shape()[dim], sort_order_of(options), is_differentiated(x))[0];
}

ShardTensor argsort(const ShardTensor& x, int dim, const SortOptions& options) {
  const OperatorCall call("argsort", x);
  dim = checked_dim(dim, x.ndim());
  return sorted_prefix(x.detach(), dim, x.shape()[dim], sort_order_of(options),
                       /*has_indices=*/true)[1];
}

TopkResult topk(const ShardTensor& x, int64_t k, int dim, const TopkOptions& options) {
  const OperatorCall call("topk", x);
  dim = checked_dim(dim, x.ndim());
  if (k < 0 || k > x.shape()[dim]) {
    throw_invalid_argument("k is %d, and has to be from 0 to %d, the extent of dimension %d", k,
                           x.shape()[dim], dim);
  }
  const SortOrder order = options.largest ? SortOrder::kLargestFirst : SortOrder::kAscending;
  const Tensors results = sorted_prefix(x, dim, k, order, /*has_indices=*/true);
  return {results[0], results[1]};
}

}  // namespace shardtensor
