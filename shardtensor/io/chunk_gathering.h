#pragma once

#include "shardtensor/io/array_writer.h"

namespace shardtensor::internal {

/// Gives each chunk of a tensor that is not `Partial` to one member of its mesh: one that holds its
/// first element, with replicas taking turns. `take` gets copies, about 32 MiB at a time, and must
/// not throw. Collective over the members.
void gather_chunks(const char* operation, const ShardTensor& tensor, const ChunkGrid& grid,
                   absl::FunctionRef<void(std::vector<Chunk>)> take);

/// `tensor`, or if it is `Partial` its value. Collective.
ShardTensor without_partial(const ShardTensor& tensor);

}  // namespace shardtensor::internal
