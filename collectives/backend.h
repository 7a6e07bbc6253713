#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace shardtensor {

/// The library that carries a mesh's messages. It alone decides the mesh's device: Gloo and MPI
/// meshes live on the CPU, NCCL meshes on CUDA.
enum class Backend : uint8_t { kGloo, kMpi, kNccl };

/// How long a rank waits for another, unless a mesh or SHARDTENSOR_TIMEOUT says otherwise.
inline constexpr std::chrono::minutes kDefaultTimeout{5};

/// Returns "gloo", "mpi" or "nccl".
std::string to_string(Backend backend);
std::ostream& operator<<(std::ostream& out, Backend backend);

/// Reads a name that `to_string` gives, as on a command line. Throws `Error` on any other name.
Backend parse_backend(std::string_view name);

}  // namespace shardtensor
