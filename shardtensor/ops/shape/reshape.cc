// Both shapes are cut into *groups* of dimensions with equal products. A reshape merges each group
// of the source into one dimension, and splits that into the target's. Where a group is sharded on
// its leading dimension alone, that step needs no move, and the layouts are chosen to make it so.

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/planner/routes/reshape_plan.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// The shapes have the same number of elements, which is 2 or more.
void find_groups(GroupedShape& source, GroupedShape& target) {
  int from = 0;
  int to = 0;
  for (int64_t left = source.shape.numel(); left > 1;) {
    int64_t taken = 1;
    for (int64_t given = 1; taken == 1 || taken != given;) {
      taken <= given ? taken *= source.shape[from++] : given *= target.shape[to++];
    }
    left /= taken;
    source.bounds.push_back(left == 1 ? source.shape.size() : from);
    target.bounds.push_back(left == 1 ? target.shape.size() : to);
  }
}

// Returns the lengths of a merged group's pieces, if each is a piece of the layout.
std::optional<std::vector<int64_t>> merged_lengths(const Layout& layout,
                                                   const GroupedShape& grouping, int group) {
  const int leading = grouping.leading_dim(group);
  for (int dim = grouping.bounds[group]; dim < grouping.bounds[group + 1]; ++dim) {
    if (dim != leading && layout.pieces(dim) > 1) return std::nullopt;
  }
  std::vector<int64_t> lengths = layout.piece_lengths(leading);
  for (int64_t& length : lengths) length *= grouping.inner(group);
  return lengths;
}

// Moves the elements from `shaped` to `merged`, or back, in one round. The same axes shard both,
// and the shard of `merged` is compact.
void move_between(const GroupedShape& grouping, const ShardTensor& shaped,
                  const ShardTensor& merged, bool is_merging) {
  const Layout& by_dims = shaped.spec().layout();
  const Layout& by_groups = merged.spec().layout();
  permit_communication([&] {
    return absl::StrFormat("move elements between %s and the merged %s", to_string(by_dims),
                           to_string(by_groups));
  });
  const MeshState& mesh = shaped.mesh().state();
  if (!mesh.coordinate) return;
  const MergePlan merge = plan_merge(grouping, by_dims, by_groups, *mesh.coordinate);
  std::vector<Region> arrays = {shaped.local().region()};
  for (const auto& [within, shape] : merge.views)
    arrays.push_back(reshaped(merged.local().slice(within), shape).region());
  const Signature signature = {
      .operation = operation(),
      .dtype = shaped.dtype(),
      .specs = Fingerprint(by_dims.fingerprint()).add(by_groups.fingerprint())};
  execute(*mesh.members, signature, is_merging ? merge.plan : merge.plan.reversed(), arrays,
          [&] { return to_string(shaped); });
}

// Chooses the target dimension for the axes that shard each group of the source.
ShardSpec target_spec(const ShardSpec& spec, const GroupedShape& source,
                      const GroupedShape& target) {
  SpecBuilder builder(replicated_spec(spec.mesh(), target.shape));
  builder.placements = spec.placements();
  for (int group = 0; group < source.groups(); ++group) {
    int dim = target.leading_dim(group);
    int64_t pieces = 1;
    for (int old = source.bounds[group]; old < source.bounds[group + 1]; ++old)
      pieces *= spec.layout().pieces(old);
    const int64_t inner = target.inner(group);
    std::optional<std::vector<int64_t>> lengths = merged_lengths(spec.layout(), source, group);
    if (lengths &&
        std::ranges::all_of(*lengths, [&](int64_t length) { return length % inner == 0; })) {
      for (int64_t& length : *lengths) length /= inner;
      builder.lengths[dim] = std::move(*lengths);
    } else if (lengths || target.shape[dim] < pieces) {
      dim = target.bounds[group] + dim_to_split(target.part(target.shape, group), pieces);
    }
    for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
      const Placement placement = spec.placements()[axis];
      if (placement.is_shard() && source.group_of(placement.dim()) == group)
        builder.placements[axis] = Shard(dim);
    }
  }
  return builder.spec();
}

ShardTensor reshaped_values(const ShardTensor& x, const Shape& shape) {
  if (shape.numel() <= 1) {
    const Tensor part = reshard_if_needed(x, replicated_spec(x.mesh(), x.shape())).local();
    return from_part(replicated_spec(x.mesh(), shape), x.dtype(),
                     [&] { return reshaped(part.clone(), shape); });
  }
  GroupedShape source = {x.shape()};
  GroupedShape target = {shape};
  find_groups(source, target);
  const ShardSpec spec = target_spec(x.spec(), source, target);

  SpecBuilder builder(replicated_spec(x.mesh(), Shape::filled(source.groups(), 1)));
  builder.placements = x.placements();
  for (Placement& placement : builder.placements) {
    if (placement.is_shard()) placement = Shard(source.group_of(placement.dim()));
  }
  bool is_merge_local = true;
  bool is_split_local = true;
  for (int group = 0; group < source.groups(); ++group) {
    const auto before = merged_lengths(x.spec().layout(), source, group);
    const auto after = merged_lengths(spec.layout(), target, group);
    builder.resize(group, source.part(source.shape, group).numel(),
                   after.value_or(before.value_or(std::vector<int64_t>())));
    is_merge_local = is_merge_local && before == builder.lengths[group];
    is_split_local = is_split_local && after;
  }
  const ShardSpec merged_spec = builder.spec();
  const ShardTensor merged =
      is_merge_local
          ? from_part(merged_spec, x.dtype(),
                      [&] {
                        return reshaped(is_split_local ? x.local().clone() : contiguous(x.local()),
                                        merged_spec.local_box().shape);
                      })
          : allocate(operation(), merged_spec, x.dtype());
  if (!is_merge_local) move_between(source, x, merged, /*is_merging=*/true);
  if (is_split_local)
    return from_part(spec, x.dtype(),
                     [&] { return reshaped(merged.local(), spec.local_box().shape); });
  ShardTensor result = allocate(operation(), spec, x.dtype());
  move_between(target, result, merged, /*is_merging=*/false);
  return result;
}

class Reshape final : public LinearPrimitive {
 public:
  explicit Reshape(const Shape& shape) : shape_(shape) {}

  uint64_t hash() const override { return hash_of("Reshape", shape_); }
  Tensors evaluate(Inputs inputs) const override { return {reshaped_values(inputs[0], shape_)}; }
  Tensors vjp(const BackwardContext& context) const override {
    return {reshape(context.gradient(), context.spec_of(0).shape())};
  }

 private:
  Shape shape_;
};

}  // namespace

ShardTensor reshape(const ShardTensor& x, const Shape& shape) {
  const OperatorCall call("reshape", x);
  Shape full = shape;
  int64_t* unknown = std::ranges::find(full, -1);
  if (unknown != full.end()) *unknown = 1;
  check_shape(call.name(), full);
  if (unknown != full.end() && full.numel() != 0) *unknown = x.shape().numel() / full.numel();
  if (full.numel() != x.shape().numel() ||
      (unknown != full.end() && *unknown != 0 && full.numel() == 0)) {
    throw_invalid_argument("%d elements cannot take the shape %s", x.shape().numel(),
                           to_string(shape));
  }
  return call.in_place_of_view(dispatch(Reshape(full), x));
}

ShardTensor flatten(const ShardTensor& x, int first, int last) {
  const OperatorCall call("flatten", x);
  const Shape old = x.ndim() == 0 ? Shape{1} : x.shape();
  first = checked_dim(first, old.size());
  last = checked_dim(last, old.size());
  if (first > last)
    throw_invalid_argument("the first dimension, %d, comes after the last, %d", first, last);
  Shape shape;
  for (int dim = 0; dim < old.size(); ++dim) {
    dim > first&& dim <= last ? void(shape[first] *= old[dim]) : shape.push_back(old[dim]);
  }
  return call.in_place_of_view(reshape(x, shape));
}

}  // namespace shardtensor
