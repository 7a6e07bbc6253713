#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shardtensor {

enum class ErrorCode : uint8_t {
  kInvalidArgument,  ///< The call makes no sense as given.
  kOutOfMemory,
  kIo,             ///< A file is missing, damaged or cannot be written.
  kUnavailable,    ///< The backend cannot run here, or the job has ended.
  kMismatch,       ///< Ranks made different calls.
  kTimeout,        ///< A rank did not answer in time.
  kTransport,      ///< A connection to another rank broke.
  kExternal,       ///< Code that `World::agree` ran threw something other than an `Error`.
  kDevice,         ///< A CUDA call failed.
  kNoConvergence,  ///< An iterative solve did not reach its tolerance.
};

/// `Error` is the only exception that the library throws. `what()` names the call, the offending
/// values and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace shardtensor
