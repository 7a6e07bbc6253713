#pragma once

#include <memory>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// An array that gives the values which its `CfEncoding` describes, or a group whose arrays do.
/// With `raw`, it is `stored` itself.
std::unique_ptr<Stored> decoded_unless(bool raw, std::unique_ptr<Stored> stored);

}  // namespace shardtensor::internal
