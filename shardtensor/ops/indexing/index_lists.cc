#include "shardtensor/ops/indexing/index_lists.h"

#include <algorithm>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/from_local.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {

ShardSpec list_spec(const ShardSpec& spec, int dim) {
  SpecBuilder builder(spec);
  for (const int other : builder.dims_but(dim)) builder.unshard(other, Replicate());
  return builder.rearrange({dim}).spec();
}

ShardSpec checked_row_spec(const ShardSpec& spec) {
  if (spec.shape().empty())
    throw_invalid_argument("%s has no rows; pass a spec with a dimension", to_string(spec));
  return list_spec(without_partial(spec), 0);
}

ShardTensor joined_list(const Tensor& own, const DeviceMesh& mesh,
                        std::vector<Placement> placements) {
  const bool has_to_move = mesh.is_member() && own.defined() && own.device() != mesh.device();
  return from_local(has_to_move ? own.to(mesh.device()) : own, mesh, std::move(placements));
}

ShardTensor joined_list(const Tensor& own, const DeviceMesh& mesh) {
  return joined_list(own, mesh, std::vector(mesh.shape().size(), Shard(0)));
}

void require_index_list(const char* name, const ShardTensor& index) {
  if (index.ndim() == 1 && !is_inexact(index.dtype()) && index.dtype() != DType::kBool) return;
  throw_invalid_argument("%s has to be one-dimensional, and of an integer dtype, but is %s %s",
                         name, to_string(index.dtype()), to_string(index.shape()));
}

std::vector<int64_t> own_indices(const ShardTensor& index, const ShardSpec& spec) {
  const Tensor part = reshard_if_needed(index, spec).local();
  if (!spec.mesh().is_member()) return {};
  if (part.dtype() == DType::kInt64) return part.to_vector<int64_t>();
  const Tensor on_host = part.device().is_cpu() ? part : part.to(Device::cpu());
  std::vector<int64_t> indices(part.numel());
  cast(compact_region(indices.data(), DType::kInt64, part.shape()), on_host.region());
  return indices;
}

std::optional<int64_t> first_outside(std::span<const int64_t> indices, int64_t lowest,
                                     int64_t end) {
  const auto found =
      std::ranges::find_if(indices, [=](int64_t index) { return index < lowest || index >= end; });
  return found != indices.end() ? std::optional(found - indices.begin()) : std::nullopt;
}

std::string index_text(int64_t index, DType dtype) {
  return dtype == DType::kUInt64 ? std::to_string(static_cast<uint64_t>(index))
                                 : std::to_string(index);
}

void throw_first_problem(ProcessGroup& group, const std::string& problem) {
  if (largest_among(group, std::ssize(problem)) == 0) return;
  for (const std::string& text : gather_texts(group, operation(), problem)) {
    if (!text.empty()) fail_operands(text);
  }
}

std::shared_ptr<const RowRoutes> routes_to_rows(const ShardSpec& source, int dim,
                                                std::vector<int64_t> wanted,
                                                const ShardSpec& result) {
  const Layout& layout = source.layout();
  return std::make_shared<const RowRoutes>(
      source.mesh(), cutting_axes(layout, dim), std::move(wanted),
      starts_of(layout.piece_lengths(dim)),
      Fingerprint(layout.fingerprint()).add(result.layout().fingerprint()));
}

RowSpecs::Pair RowSpecs::like(const ShardTensor& x) const {
  if (x.ndim() == 1) return lists_;
  const ShardSpec& model = x.spec();
  if (const Extended* kept = recent_.find([&](const Extended& one) { return one.model == model; }))
    return kept->specs;
  const auto extended = [&](const ShardSpec& list) {
    std::vector<Placement> placements = list.placements();
    for (size_t axis = 0; axis < placements.size(); ++axis) {
      const Placement own = model.placements()[axis];
      if (!lists_.result.placements()[axis].is_shard() && own.is_shard() && own.dim() != 0)
        placements[axis] = own;
    }
    const ShardSpec placed(model.mesh(), model.layout().with_placements(operation(), placements));
    return SpecBuilder(placed).resize(0, list.shape()[0], SpecBuilder(list).lengths[0]).spec();
  };
  return recent_.add({model, {extended(lists_.source), extended(lists_.result)}}).specs;
}

}  // namespace shardtensor::internal
