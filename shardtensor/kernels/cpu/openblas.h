#pragma once

#include <mutex>

namespace shardtensor::internal::cpu {

/// Returns whether this build has OpenBLAS, and no BLAS of the host's with 64-bit integers would
/// get our calls or OpenBLAS's own. The first call loads the library, and throws if it is missing.
bool can_use_openblas();

/// Returns the address of one of OpenBLAS's functions. The first call loads the library. Throws if
/// the library or the function is missing.
void* openblas_symbol(const char* name);

template <typename Function>
Function* openblas_function(const char* name) {
  return reinterpret_cast<Function*>(openblas_symbol(name));
}

/// A `BlasCall` lives around each of our calls of OpenBLAS. That library has one thread count for
/// the process, which is ours while any `BlasCall` lives, and then the host program's again. The
/// constructor throws `kOutOfMemory` where OpenBLAS would run out of memory.
class BlasCall {
 public:
  BlasCall();
  BlasCall(const BlasCall&) = delete;
  BlasCall& operator=(const BlasCall&) = delete;
  ~BlasCall();

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace shardtensor::internal::cpu
