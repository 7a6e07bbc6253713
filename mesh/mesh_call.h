#pragma once

#include <exception>

#include "shardtensor/base/memory/deferred_work.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {

/// The scope of a public call that all members of a mesh make. It is traced, and if it throws on
/// some members only, the mesh fails before their next calls can be mistaken for this one.
class MeshCall {
 public:
  template <typename Subject>
  MeshCall(const MeshState& mesh, const char* operation, const Subject& subject)
      : traced_(mesh.world, operation, subject), mesh_(mesh), operation_(operation) {}
  MeshCall(const MeshCall&) = delete;
  MeshCall& operator=(const MeshCall&) = delete;
  ~MeshCall() {
    if (std::uncaught_exceptions() > exceptions_before_ && mesh_.members != nullptr) {
      thread_context.call_name = nullptr;
      // Other errors are mostly met by all members, and need no message.
      const std::optional<Error> own = out_of_memory_in_flight();
      // The deferred operators came before this call, and other ranks may have run theirs.
      if (!own) error_from(run_deferred_exchanges);
      own ? mesh_.members->reject(*own) : mesh_.members->skip(operation_);
    }
  }

 private:
  TracedCall traced_;
  const MeshState& mesh_;
  const char* operation_;
  ScopedValue<const char*> name_{thread_context.call_name, operation_};
  int exceptions_before_ = std::uncaught_exceptions();
};

}  // namespace shardtensor::internal
