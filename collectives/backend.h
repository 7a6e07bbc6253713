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

/// Leaves the choice between the CPU backends to the mesh; see `MeshOptions::backend`. No mesh has
/// this value. It is not an enumerator, so that a `switch` over the three backends is complete.
inline constexpr Backend kAutoBackend{3};

/// Whether this build of the library includes `backend`. The job or the host may still lack what it
/// needs.
bool has_backend(Backend backend);

/// How long a rank waits for another, unless a mesh or SHARDTENSOR_TIMEOUT says otherwise.
inline constexpr std::chrono::minutes kDefaultTimeout{5};

/// Returns "gloo", "mpi" or "nccl", or "auto" for `kAutoBackend`.
std::string to_string(Backend backend);
std::ostream& operator<<(std::ostream& out, Backend backend);

/// Reads a name that `to_string` gives, as on a command line. Throws `Error` on any other name.
Backend parse_backend(std::string_view name);

}  // namespace shardtensor
