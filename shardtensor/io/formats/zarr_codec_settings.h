#pragma once

#include <optional>
#include <string>

#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_codecs.h"

namespace shardtensor::internal {

/// Returns the codec that has `name`, with or without the prefix "numcodecs.", and the settings in
/// the object `settings`. The result is empty if decoding has nothing to do. A filter whose
/// settings leave out the type of its input gets `input`.
std::optional<ZarrCodec> zarr_codec_named(const std::string& name, const Json& settings,
                                          FilterType input);

}  // namespace shardtensor::internal
