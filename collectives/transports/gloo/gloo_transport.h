#pragma once

#include <memory>

#include "shardtensor/collectives/transports/transport.h"

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::internal {

inline constexpr Transport::Traits kGlooTraits = {
    .chunk_bytes = 1 << 20, .window = 4, .has_wide_tags = true};

/// Makes a transport over a connected context, which nothing else may use.
std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<gloo::Context> context);

}  // namespace shardtensor::internal
