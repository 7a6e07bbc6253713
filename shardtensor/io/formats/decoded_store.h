#pragma once

#include <memory>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Wraps an array so that reading gives the values which its `CfEncoding` describes, or a group so
/// that its arrays do. If `raw` is true, it returns `stored` itself.
std::unique_ptr<StoreNode> decoded_unless(bool raw, std::unique_ptr<StoreNode> stored);

}  // namespace shardtensor::internal
