#pragma once

#include <dlfcn.h>

namespace shardtensor::internal {

/// Returns a function of OpenMP, or null. The process may have OpenMP even if this build has not.
template <typename Function>
Function* openmp_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace shardtensor::internal
