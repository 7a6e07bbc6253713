// Both shapes are cut into *groups* of dimensions with equal products. A reshape merges each group
// of the source into one dimension, and splits that into the target's. Where a group is sharded on
// its leading dimension alone, that step needs no move, and the layouts are chosen to make it so.

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/mismatch.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Group g is the dimensions from `bounds[g]` up to `bounds[g + 1]`.
struct Grouping {
  Shape shape;
  std::vector<int> bounds = {0};

  int groups() const { return static_cast<int>(bounds.size()) - 1; }
  int group_of(int dim) const {
    return static_cast<int>(std::ranges::upper_bound(bounds, dim) - bounds.begin()) - 1;
  }
  Shape part(const Shape& values, int group) const {
    return std::vector(values.begin() + bounds[group], values.begin() + bounds[group + 1]);
  }
  int leading_dim(int group) const {
    int dim = bounds[group];
    while (shape[dim] == 1) ++dim;
    return dim;
  }
  int64_t inner(int group) const { return part(shape, group).numel() / shape[leading_dim(group)]; }
};

// The shapes have the same number of elements, which is 2 or more.
void find_groups(Grouping& source, Grouping& target) {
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

// The pieces of a merged group, if each is a piece of the layout.
std::optional<std::vector<int64_t>> merged_lengths(const Layout& layout, const Grouping& grouping,
                                                   int group) {
  const int leading = grouping.leading_dim(group);
  for (int dim = grouping.bounds[group]; dim < grouping.bounds[group + 1]; ++dim) {
    if (dim != leading && layout.pieces(dim) > 1) return std::nullopt;
  }
  std::vector<int64_t> lengths = layout.piece_lengths(leading);
  for (int64_t& length : lengths) length *= grouping.inner(group);
  return lengths;
}

// Calls `fn(box, within)` on the boxes of the grouped shape that make up the box `merged`, and on
// where each lies in that.
void for_each_unmerged(const Grouping& grouping, const Box& merged,
                       absl::FunctionRef<void(const Box&, const Box&)> fn) {
  if (merged.empty()) return;
  std::vector<std::vector<std::pair<Box, int64_t>>> runs(grouping.groups());
  Shape counts;
  for (int group = 0; group < grouping.groups(); ++group) {
    int64_t done = 0;
    for_each_box_in_range(grouping.part(grouping.shape, group), merged.offset[group],
                          merged.shape[group], [&](const Box& run) {
                            runs[group].emplace_back(run,
                                                     std::exchange(done, done + run.shape.numel()));
                          });
    counts.push_back(std::ssize(runs[group]));
  }
  Shape choice = Shape::filled(counts.size(), 0);
  do {
    Box box = whole(grouping.shape);
    Box within = merged;
    for (int group = 0; group < grouping.groups(); ++group) {
      const auto& [run, start] = runs[group][choice[group]];
      std::ranges::copy(run.offset, box.offset.begin() + grouping.bounds[group]);
      std::ranges::copy(run.shape, box.shape.begin() + grouping.bounds[group]);
      within.offset[group] = start;
      within.shape[group] = run.shape.numel();
    }
    fn(box, within);
  } while (advance(choice, counts));
}

// The least merged box that holds `box`, which is not empty.
Box merged_hull(const Grouping& grouping, const Box& box) {
  Box hull;
  for (int group = 0; group < grouping.groups(); ++group) {
    const Shape strides = compact_strides(grouping.part(grouping.shape, group));
    hull.offset.push_back(internal::dot(grouping.part(box.offset, group), strides));
    hull.shape.push_back(1 + internal::dot(grouping.part(box.shape, group), strides) -
                         internal::dot(Shape::filled(strides.size(), 1), strides));
  }
  return hull;
}

// In one round, from `shaped` to `merged` or back. The same axes shard both, and the part of
// `merged` is compact.
void move_between(const Grouping& grouping, const ShardTensor& shaped, const ShardTensor& merged,
                  bool is_merging) {
  const Layout& by_dims = shaped.spec().layout();
  const Layout& by_groups = merged.spec().layout();
  permit_communication([&] {
    return absl::StrFormat("move elements between %s and the merged %s", to_string(by_dims),
                           to_string(by_groups));
  });
  const MeshState& mesh = shaped.mesh().state();
  if (!mesh.coordinate) return;
  Coordinate pattern = *mesh.coordinate;
  for (int axis = 0; axis < pattern.size(); ++axis) {
    if (shaped.placements()[axis].is_shard()) pattern[axis] = Layout::kAny;
  }
  P2POps ops;
  for_each_unmerged(grouping, merged.local_box(), [&](const Box& box, const Box& within) {
    const Region region = reshaped(merged.local().slice(within), box.shape).region();
    by_dims.for_each_holder(box, pattern, [&](const Coordinate& place, const Box& overlap) {
      ops.receives.push_back(
          {mesh.topology.rank_at(place), region.subregion(relative_to(overlap, box.offset))});
    });
  });
  if (const Box own = shaped.local_box(); !own.empty()) {
    by_groups.for_each_holder(
        merged_hull(grouping, own), pattern, [&](const Coordinate& place, const Box& /*overlap*/) {
          for_each_unmerged(
              grouping, by_groups.box_at(place), [&](const Box& box, const Box& /*within*/) {
                const Box overlap = intersect(box, own);
                if (!overlap.empty())
                  ops.sends.push_back(
                      {mesh.topology.rank_at(place),
                       shaped.local().region().subregion(relative_to(overlap, own.offset))});
              });
        });
  }
  if (!is_merging) std::swap(ops.sends, ops.receives);
  const Signature signature = {
      .operation = operation(),
      .dtype = shaped.dtype(),
      .specs = Fingerprint(by_dims.fingerprint()).add(by_groups.fingerprint())};
  explaining_mismatch(
      mesh.world, [&] { mesh.members->exchange(signature, ops); },
      [&] { return to_string(shaped); });
}

// Where the axes that shard a group of the source go.
ShardSpec target_spec(const ShardSpec& spec, const Grouping& source, const Grouping& target) {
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
  Grouping source = {x.shape()};
  Grouping target = {shape};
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
