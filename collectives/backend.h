#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace shardtensor {

/// What carries a mesh's messages. It alone decides the mesh's device: Gloo and MPI meshes live on
/// the CPU, NCCL meshes on CUDA.
enum class Backend : uint8_t { kGloo, kMpi, kNccl };

/// How long a rank waits for another, unless a mesh or SHARDTENSOR_TIMEOUT says otherwise.
inline constexpr std::chrono::minutes kDefaultTimeout{5};

/// "gloo", "mpi" or "nccl".
std::string to_string(Backend backend);
std::ostream& operator<<(std::ostream& out, Backend backend);

/// The inverse of `to_string`, for command lines. Throws `Error` on any other name.
Backend parse_backend(std::string_view name);

}  // namespace shardtensor
