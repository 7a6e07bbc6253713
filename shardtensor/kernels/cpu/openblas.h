#pragma once

#include <mutex>

namespace shardtensor::internal::cpu {

/// The address of a function of OpenBLAS, which the first call loads. Throws if it cannot.
void* openblas_symbol(const char* name);

template <typename Function>
Function* openblas_function(const char* name) {
  return reinterpret_cast<Function*>(openblas_symbol(name));
}

/// The scope of our calls of OpenBLAS. Its one thread count for the process is ours while any such
/// scope lives, and then the host's again. Throws `kOutOfMemory` where OpenBLAS would find none.
class BlasCall {
 public:
  BlasCall();
  BlasCall(const BlasCall&) = delete;
  BlasCall& operator=(const BlasCall&) = delete;
  ~BlasCall();

 private:
  std::unique_lock<std::mutex> turn_;
};

}  // namespace shardtensor::internal::cpu
