#include "shardtensor/core/halo_walls.h"

#include <algorithm>
#include <array>
#include <utility>

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {
namespace {

// The faces of walls that have passed their checks raise no errors under this name.
constexpr const char* kPlanningWalls = "with_halo";

// Sets `out` to a function of the operands. Regions cost less than views of tensors would.
template <typename... Regions>
void compute_on_regions(Function function, const Region& out, const Regions&... operands) {
  kernels_for(out.device).apply(function, working_dtype(out.dtype), std::array{out, operands...});
}

Region number_throughout(const Scalar& number, const Shape& shape) {
  Region region = compact_region(number.data(), number.dtype(), shape);
  region.strides = Shape::filled(shape.size(), 0);
  return region;
}

ShardSpec spec_of_face(const ShardSpec& field, const WallFace& face) {
  SpecBuilder builder(field);
  for (int dim = 0; dim < field.shape().size(); ++dim) {
    if (std::ranges::count(face.field_dims, dim) == 0)
      builder.unshard(dim, Replicate()).resize(dim, 1);
  }
  static_assert(WallFace::kBroadcast == SpecBuilder::kNew);
  builder.rearrange(face.field_dims);
  return ShardSpec(field.mesh(), Layout(kPlanningWalls, field.layout().topology(), builder.shape,
                                        builder.placements, builder.lengths));
}

}  // namespace

std::shared_ptr<const HaloWalls> HaloWalls::make(const ShardSpec& spec, const HaloOptions& options,
                                                 HaloPlan& plan) {
  HaloWalls walls;
  walls.faces_ = wall_faces(spec.shape(), options);
  for (const WallFace& face : walls.faces_) walls.add_layout(spec, face, plan);
  if (spec.mesh().is_member()) {
    walls.steps_ = wall_steps(spec.shape(), options, walls.faces_, spec.local_box());
    walls.split_steps(options, plan);
  }
  if (walls.faces_.empty() && walls.steps_.empty()) return nullptr;
  return std::make_shared<const HaloWalls>(std::move(walls));
}

void HaloWalls::add_layout(const ShardSpec& field, const WallFace& face, HaloPlan& plan) {
  const ShardSpec spec = spec_of_face(field, face);
  FaceLayout layout = {spec, lies_within(face.values.spec().layout(), spec.layout()), {}};
  for (const HaloOptions& padding : face.paddings) {
    const Halo& halo = *layout.halos.emplace_back(
        make_halo(spec, checked_halo_options(kPlanningWalls, padding, spec, face.values.dtype())));
    if (!spec.mesh().is_member()) continue;
    Box independent = plan.independent;
    for (int own = 0; own < face.values.ndim(); ++own) {
      const int dim = face.field_dims[own];
      if (dim == WallFace::kBroadcast) continue;
      independent.offset[dim] = halo.plan.independent.offset[own] + face.shifts[own];
      independent.shape[dim] = halo.plan.independent.shape[own];
    }
    if (!plan.independent.empty() && independent != plan.independent)
      plan.independent = intersect(plan.independent, independent);
  }
  layouts_.push_back(std::move(layout));
}

void HaloWalls::split_steps(const HaloOptions& options, const HaloPlan& plan) {
  if (plan.independent.empty()) {
    late_steps_ = steps_;
    return;
  }
  Box reach = plan.independent;
  for (int dim = 0; dim < reach.shape.size(); ++dim) {
    reach.offset[dim] -= options.width[dim].before;
    reach.shape[dim] += options.width[dim].before + options.width[dim].after;
  }
  for (const WallStep& step : steps_) {
    const auto add_late = [&](const Box& part) { late_steps_.emplace_back(step).ghosts = part; };
    const Box early = intersect(step.ghosts, reach);
    if (early.empty()) {
      add_late(step.ghosts);
    } else {
      early_steps_.emplace_back(step).ghosts = early;
      for_each_shell(step.ghosts, early, add_late);
    }
  }
}

std::vector<FaceBuffers> HaloWalls::allocate_buffers(const char* operation,
                                                     const TensorState& field) const {
  std::vector<FaceBuffers> all(faces_.size());
  for (size_t face = 0; face < faces_.size(); ++face) {
    const FaceLayout& layout = layouts_[face];
    for (const std::shared_ptr<const Halo>& halo : layout.halos)
      all[face].copies.push_back(
          allocate(operation, layout.spec, faces_[face].values.dtype(), halo));
    all[face].term =
        allocate_local(operation, field.mesh().members.get(), layout.halos[0]->plan.padded_shape,
                       working_dtype(field.local.dtype()), field.local.device());
  }
  return all;
}

// The values are copied every time, since the program may have written them through a pointer.
void HaloWalls::load_faces(const char* operation, const TensorState& field,
                           absl::FunctionRef<void(const TensorState&)> exchange) const {
  if (faces_.empty()) return;
  if (field.face_buffers == nullptr) {
    field.face_buffers =
        std::make_shared<const std::vector<FaceBuffers>>(allocate_buffers(operation, field));
  }
  for (size_t face = 0; face < faces_.size(); ++face) {
    const TensorState& values = *faces_[face].values.shared_state();
    const std::vector<ShardTensor>& copies = (*field.face_buffers)[face].copies;
    const TensorState& first = *copies[0].shared_state();
    values.complete();
    if (!layouts_[face].is_local) {
      const Redistribution move = {.operation = operation,
                                   .mesh = field.mesh(),
                                   .is_among_members = true,
                                   .dtype = values.local.dtype()};
      move.run({values.layout(), values.local}, {first.layout(), first.local});
    } else if (first.local.numel() != 0) {
      const Box own = relative_to(first.spec.local_box(), values.spec.local_box().offset);
      copy(first.local.region(), values.local.region().subregion(own));
    }
    if (copies.size() > 1) copy(copies[1].shared_state()->local.region(), first.local.region());
    for (const ShardTensor& padded : copies) exchange(*padded.shared_state());
  }
}

// Returns the term, broadcast to the ghost cells.
Region HaloWalls::compute_term(const TensorState& field, const WallStep::Term& term,
                               const Box& ghosts) const {
  using enum Function;
  const WallFace& face = faces_[term.face];
  const FaceBuffers& buffers = (*field.face_buffers)[term.face];
  const Box cells = face.cells_for(ghosts);
  const auto values = [&](size_t padding) {
    return buffers.copies[padding].shared_state()->padded.region().subregion(cells);
  };
  const Region own = buffers.term.region().subregion(cells);
  const bool extrapolates = buffers.copies.size() > 1;
  if (extrapolates) {
    compute_on_regions(kSubtract, own, values(0), values(1));
    compute_on_regions(kAdd, own, own, values(0));
  }
  const Scalar weight = term.weight;
  compute_on_regions(kMultiply, own, extrapolates ? own : values(0),
                     number_throughout(weight, cells.shape));
  Region spread = own;
  spread.shape = ghosts.shape;
  spread.strides = Shape::filled(ghosts.shape.size(), 0);
  for (int dim = 0; dim < cells.shape.size(); ++dim) {
    if (face.field_dims[dim] != WallFace::kBroadcast)
      spread.strides[face.field_dims[dim]] = own.strides[dim];
  }
  return spread;
}

void HaloWalls::apply(const TensorState& field, Phase phase) const {
  const std::vector<WallStep>& steps = phase == Phase::kEarly ? early_steps_ : late_steps_;
  if (steps.empty()) return;
  const Region padded = field.padded.region();
  for (const WallStep& step : steps) {
    const Region ghosts = padded.subregion(step.ghosts);
    bool negates = step.negates;
    const auto add = [&](const Region& term) {
      compute_on_regions(std::exchange(negates, false) ? Function::kSubtract : Function::kAdd,
                         ghosts, term, ghosts);
    };
    if (step.offset) add(number_throughout(*step.offset, ghosts.shape));
    for (const WallStep::Term& term : step.terms) add(compute_term(field, term, step.ghosts));
    if (negates) compute_on_regions(Function::kNegative, ghosts, ghosts);
  }
}

void HaloWalls::negate(const TensorState& field) const {
  for (const WallStep& step : steps_) {
    const Region ghosts = field.padded.region().subregion(step.ghosts);
    if (step.negates) compute_on_regions(Function::kNegative, ghosts, ghosts);
  }
}

}  // namespace shardtensor::internal
