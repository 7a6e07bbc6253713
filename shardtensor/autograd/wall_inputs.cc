#include "shardtensor/autograd/wall_inputs.h"

#include "shardtensor/core/factories.h"
#include "shardtensor/core/halo.h"
#include "shardtensor/core/halo_walls.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/shape/wall_steps.h"

namespace shardtensor::internal {
namespace {

struct VariableWalls {
  size_t field;
  std::shared_ptr<const HaloWalls> walls;
  // For each face, these are the positions of its padded copies among the inputs.
  std::vector<std::vector<size_t>> copies;
};

// The exchange has added the walls' values already. This adds zeros that have their derivatives.
ShardTensor part_with_wall_derivatives(const VariableWalls& variable,
                                       const std::vector<ShardTensor>& parts) {
  const OperatorCall call("local_map", parts);
  std::vector<PaddedFace> changes;
  for (const std::vector<size_t>& copies : variable.copies) {
    PaddedFace& face = changes.emplace_back();
    for (const size_t input : copies) face.push_back(parts[input] - parts[input].detach());
  }
  std::vector<WallStep> steps(variable.walls->steps().begin(), variable.walls->steps().end());
  for (WallStep& step : steps) step.offset.reset();
  const ShardTensor change = zeros_like(parts[variable.field]);
  run_wall_steps(change, steps, variable.walls->faces(), changes);
  return parts[variable.field] + change;
}

}  // namespace

TensorFunction add_wall_inputs(const TensorFunction& fn, std::vector<ShardTensor>& inputs) {
  const size_t count = inputs.size();
  std::vector<VariableWalls> all;
  for (size_t field = 0; field < count; ++field) {
    const Halo* halo = inputs[field].shared_state()->halo.get();
    const std::span<const WallFace> faces = faces_of(halo);
    std::vector<std::vector<size_t>> copies(faces.size());
    const size_t before = inputs.size();
    for (size_t face = 0; face < faces.size(); ++face) {
      if (!is_differentiated(faces[face].values)) continue;
      const ShardTensor values =
          redistribute_as(operation(), faces[face].values, halo->walls->spec_of(face));
      for (const HaloOptions& padding : faces[face].paddings) {
        copies[face].push_back(inputs.size());
        inputs.push_back(with_halo(values, padding));
      }
    }
    if (inputs.size() > before) all.push_back({field, halo->walls, std::move(copies)});
  }
  if (all.empty()) return {};
  return [&fn, count, all = std::move(all)](const std::vector<ShardTensor>& parts) {
    std::vector<ShardTensor> own = parts;
    own.resize(count);
    for (const VariableWalls& variable : all)
      own[variable.field] = part_with_wall_derivatives(variable, parts);
    return fn(own);
  };
}

}  // namespace shardtensor::internal
