#pragma once

#include <memory>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// Returns the `size` bytes that a raw deflate stream holds, whose CRC-32 has to be `crc`. Several
/// threads may read them.
///
/// A deflate stream can only be read forwards. Once a read has gone backwards, the source keeps
/// places from which it can start again, so that reading at any offset costs a bounded amount.
std::unique_ptr<ByteSource> inflated_bytes(std::unique_ptr<ByteSource> deflated, int64_t size,
                                           uint32_t crc);

}  // namespace shardtensor::internal
