#pragma once

#include "shardtensor/io/array_writer.h"

namespace shardtensor::internal {

/// Assembles each chunk of a tensor on one member of its mesh. That member holds the chunk's first
/// element, and replicas take turns. The tensor must not be `Partial`. `take` gets copies, about 32
/// MiB at a time, and must not throw. It is collective over the mesh's members.
void gather_chunks(const char* operation, const ShardTensor& tensor, const ChunkGrid& grid,
                   absl::FunctionRef<void(std::vector<Chunk>)> take);

/// Returns `tensor` with every `Partial` placement reduced, or `tensor` itself if it has none.
/// Collective.
ShardTensor without_partial(const ShardTensor& tensor);

}  // namespace shardtensor::internal
