#include "shardtensor/ops/shape/wall_steps.h"

#include <utility>

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

View view_of_box(const Shape& shape, const Box& box) {
  View view(shape);
  for (int dim = 0; dim < shape.size(); ++dim) view.narrow(dim, box.offset[dim], box.shape[dim]);
  return view;
}

// Returns the values of a face in `dtype`, in a shape that broadcasts to the ghost cells.
ShardTensor values_for_ghosts(const WallFace& face, const PaddedFace& values, const Box& ghosts,
                              DType dtype) {
  std::vector<int> sources(ghosts.shape.size(), SpecBuilder::kNew);
  for (int own = 0; own < face.values.ndim(); ++own) {
    if (face.field_dims[own] != WallFace::kBroadcast) sources[face.field_dims[own]] = own;
  }
  const View view = view_of_box(values[0].shape(), face.cells_for(ghosts)).rearrange(sources);
  const ShardTensor first = converted_to(apply_view(values[0], view), dtype);
  return values.size() == 1 ? first
                            : first - converted_to(apply_view(values[1], view), dtype) + first;
}

}  // namespace

void run_wall_steps(const ShardTensor& padded, std::span<const WallStep> steps,
                    std::span<const WallFace> faces, std::span<const PaddedFace> values) {
  for (const WallStep& step : steps) {
    const ShardTensor ghosts = apply_view(padded, view_of_box(padded.shape(), step.ghosts));
    bool negates = step.negates;
    const auto add_term = [&](const Operand& term) {
      (std::exchange(negates, false) ? subtract : add)(term, ghosts, ghosts);
    };
    if (step.offset) add_term(*step.offset);
    for (const auto& [face, weight] : step.terms) {
      if (values[face].empty()) continue;
      add_term(values_for_ghosts(faces[face], values[face], step.ghosts, padded.dtype()) * weight);
    }
    if (negates) negative(ghosts, ghosts);
  }
}

}  // namespace shardtensor::internal
