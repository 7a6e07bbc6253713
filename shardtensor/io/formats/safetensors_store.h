#pragma once

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// The root of a safetensors file or index. As a `StoreNode`, it takes the slashes in a tensor's
/// name for groups, and escapes a name that cannot be a member's. These functions use the names as
/// they are stored.
class SafetensorsRoot : public StoreNode {
 public:
  /// Returns the names in sorted order.
  virtual std::vector<std::string> tensor_names() const = 0;
  /// Opens one of the `tensor_names`.
  virtual std::unique_ptr<StoreNode> open_tensor(const std::string& name) const = 0;
};

}  // namespace shardtensor::internal
