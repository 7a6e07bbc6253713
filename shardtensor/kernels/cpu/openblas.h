#pragma once

#include <mutex>

namespace shardtensor::internal::cpu {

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
