#include <dlfcn.h>

#include <map>
#include <mutex>

#include "shardtensor/kernels/cuda/vendor.h"

namespace shardtensor::internal::cuda {

// The cache is keyed on addresses, since the names are string literals.
void* vendor_function(const char* library, const char* name) {
  static std::mutex mutex;
  static auto& known = *new std::map<const char*, void*>;
  const std::lock_guard lock(mutex);
  void*& function = known[name];
  if (function != nullptr) return function;
  if (void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL)) function = dlsym(handle, name);
  if (function == nullptr) {
    throw Error(ErrorCode::kUnavailable, std::string("cannot call ") + name + " (" + dlerror() +
                                             "); put the CUDA toolkit's " + library +
                                             " on LD_LIBRARY_PATH");
  }
  return function;
}

}  // namespace shardtensor::internal::cuda
