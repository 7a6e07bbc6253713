#pragma once

#include <cstdint>
#include <vector>

#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/mesh/placement.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Describes the local tensor that each rank passed to a call that has to learn shapes. All ranks
/// get the same facts, so they all find the same errors.
class GatheredLocalInfo {
 public:
  struct Answer {
    Shape shape;
    DType dtype;
    bool is_defined;
    Device device;
    Device mesh_device;
    uint64_t checksum;
  };

  /// Collective over the mesh's metadata group. Throws on all of its ranks unless they pass the
  /// same `placements`, `src` and `cuts_hash`.
  GatheredLocalInfo(const char* operation, const MeshState& mesh, const Tensor& local,
                    const std::vector<Placement>& placements, int src = 0, uint64_t cuts_hash = 0,
                    uint64_t checksum = 0);

  /// Returns a lineage for the tensor that the call makes. All ranks get the same, and no two calls
  /// do.
  uint64_t lineage() const { return lineage_; }

  /// Returns what `rank`, which is in the metadata group, passed.
  const Answer& of(int rank) const;
  /// Throws unless the tensor of `rank` is on the device that the mesh has there.
  void require_mesh_device(const char* operation, int rank) const;

 private:
  const MeshState& mesh_;
  std::vector<Answer> answers_;
  uint64_t lineage_;
};

/// Returns the error for a tensor of `rank` that is on a different device from its mesh.
Error wrong_device(const char* operation, int rank, Device device, const MeshState& mesh,
                   Device mesh_device);

}  // namespace shardtensor::internal
