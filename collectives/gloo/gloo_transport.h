#pragma once

#include <memory>

#include "shardtensor/collectives/transport.h"

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::internal {

/// A transport over a connected context, which nothing else may use.
std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<gloo::Context> context);

}  // namespace shardtensor::internal
