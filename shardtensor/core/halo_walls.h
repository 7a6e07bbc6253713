#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <span>
#include <vector>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/wall_plan.h"

namespace shardtensor::internal {

/// Holds the memory that one field uses for one of its faces.
struct FaceBuffers {
  /// These are copies of the values, one for each of the face's paddings.
  std::vector<ShardTensor> copies;
  /// This has the shape of a padded copy, and the dtype that the field is computed in.
  Tensor term;
};

/// Turns the mirror images in a halo's ghost cells into the values that its walls call for.
///
/// Each face is a small field that is cut as the large one is. Its ghost cells travel in the same
/// round as those of the field.
class HaloWalls {
 public:
  /// The early ghost cells are those within reach of `HaloPlan::independent`. They need no message.
  enum class Phase : uint8_t { kEarly, kLate };

  /// Returns null if plain copies are all that the walls need. It narrows `plan.independent` to the
  /// cells that are independent of the faces' messages too.
  static std::shared_ptr<const HaloWalls> make(const ShardSpec& spec, const HaloOptions& options,
                                               HaloPlan& plan);

  std::span<const WallFace> faces() const { return faces_; }
  /// Returns the spec under which each rank has the values for its own shard of the field.
  const ShardSpec& spec_of(size_t face) const { return layouts_[face].spec; }
  std::span<const WallStep> steps() const { return steps_; }

  // The `field` of these methods has these walls, and this rank is a member of its mesh.

  /// Copies the present values of the faces, and passes each copy to `exchange`, which has to fill
  /// its ghost cells. Collective.
  void load_faces(const char* operation, const TensorState& field,
                  absl::FunctionRef<void(const TensorState&)> exchange) const;
  /// Runs the steps on ghost cells that have just got their mirror images.
  void apply(const TensorState& field, Phase phase) const;
  /// Changes the signs that `apply` does. This is the adjoint of its linear part.
  void negate(const TensorState& field) const;

 private:
  struct FaceLayout {
    ShardSpec spec;
    /// This says whether every rank already holds the values that it needs.
    bool is_local;
    std::vector<std::shared_ptr<const Halo>> halos;
  };

  void add_layout(const ShardSpec& field, const WallFace& face, HaloPlan& plan);
  void split_steps(const HaloOptions& options, const HaloPlan& plan);
  std::vector<FaceBuffers> allocate_buffers(const char* operation, const TensorState& field) const;
  Region compute_term(const TensorState& field, const WallStep::Term& term,
                      const Box& ghosts) const;

  std::vector<WallFace> faces_;
  std::vector<FaceLayout> layouts_;
  std::vector<WallStep> steps_;
  std::vector<WallStep> early_steps_;
  std::vector<WallStep> late_steps_;
};

/// Returns the faces of the walls of `halo`, which may be null.
inline std::span<const WallFace> faces_of(const Halo* halo) {
  return halo != nullptr && halo->walls != nullptr ? halo->walls->faces()
                                                   : std::span<const WallFace>();
}

}  // namespace shardtensor::internal
