#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/version.h"

namespace shardtensor::internal::cuda {
namespace {

namespace fs = std::filesystem;

std::atomic<Driver*> loaded = nullptr;

// Returns the path of the shared library or program that contains this code.
fs::path own_file() {
  Dl_info info = {};
  link_map* module = nullptr;
  dladdr1(&loaded, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP);
  std::error_code ignored;
  return fs::canonical(
      module != nullptr && *module->l_name != '\0' ? module->l_name : "/proc/self/exe", ignored);
}

// A build defines these if the library's folder, or its name among Bazel's runfiles, is another.
#ifndef SHARDTENSOR_LIB_FROM_BIN
#define SHARDTENSOR_LIB_FROM_BIN "../lib"
#endif
#ifndef SHARDTENSOR_BAZEL_REPOSITORY
#define SHARDTENSOR_BAZEL_REPOSITORY "shardtensor"
#endif

// The path is resolved at start-up, before the program can change its working directory.
const fs::path* const kOwnFile = new fs::path(own_file());

std::string find_library() {
  const char* chosen = std::getenv("SHARDTENSOR_CUDA_LIBRARY");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  require_part("no CUDA library", OptionalPart::kCuda);
  const std::string installed = "libshardtensor_cuda.so." + version();
  const fs::path built =
      SHARDTENSOR_BAZEL_REPOSITORY "/shardtensor/kernels/cuda/libshardtensor_cuda.so";
  std::vector<fs::path> places = {kOwnFile->parent_path() / installed,
                                  kOwnFile->parent_path() / SHARDTENSOR_LIB_FROM_BIN / installed,
                                  (kOwnFile->string() + ".runfiles") / built};
  if (const char* runfiles = std::getenv("RUNFILES_DIR")) places.push_back(runfiles / built);
  for (const fs::path& place : places) {
    if (std::error_code ignored; fs::exists(place, ignored)) return place;
  }
  fail(ErrorCode::kUnavailable,
       "there is no %s beside \"%s\"; install it there, or set SHARDTENSOR_CUDA_LIBRARY", installed,
       kOwnFile->string());
}

Driver* load() {
  const std::string path = find_library();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) {
    fail(ErrorCode::kUnavailable,
         "shardtensor's CUDA library does not load (%s); check that libnccl.so.2 is on "
         "LD_LIBRARY_PATH, and SHARDTENSOR_CUDA_LIBRARY if it is set",
         dlerror());
  }
  const auto entry = reinterpret_cast<decltype(&shardtensor_cuda_driver)>(
      dlsym(library, "shardtensor_cuda_driver"));
  Driver* found = entry != nullptr ? entry(version().c_str()) : nullptr;
  if (found == nullptr) {
    fail(ErrorCode::kUnavailable, "\"%s\" is not the CUDA library of shardtensor %s; install again",
         path, version());
  }
  return found;
}

}  // namespace

Driver& driver() {
  if (loaded == nullptr) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (loaded == nullptr) loaded = load();
  }
  return *loaded;
}

Driver* loaded_driver() { return loaded; }

void require_device(const char* operation, Device device) {
  int count = 0;
  try {
    count = driver().device_count();
  } catch (const Error& error) {
    fail(error.code(), "%s: cannot use %s: %s", operation, to_string(device), error.what());
  }
  if (device.index < 0 || device.index >= count) {
    fail(ErrorCode::kUnavailable,
         "%s: cannot use %s: this process sees %d GPU%s; choose one from 0 to %d", operation,
         to_string(device), count, count == 1 ? "" : "s", count - 1);
  }
}

}  // namespace shardtensor::internal::cuda
