// OpenBLAS maps a large buffer for each thread, and tries forever if that fails. It also starts a
// thread per core as soon as it is loaded, and joins them at exit. Under a limit on addresses, a
// program that merely linked it could therefore hang. So it is loaded at its first use, and under
// such a limit it gets only the threads and buffers for which there is room.
//
// The host may link another BLAS, such as MKL with 64-bit integers. We take each routine from
// OpenBLAS's own handle, but the dynamic linker would bind OpenBLAS's calls of its own routines to
// the host's library.

#include "shardtensor/kernels/cpu/openblas.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <vector>

#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/affinity.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr const char* kLibraryName = "libopenblas.so.0";
// This covers the library with its kernels for all processors, and the Fortran runtime.
constexpr int64_t kLibraryBytes = 64 << 20;
// BUFFER_SIZE is 128 MiB on x86-64, and less on Arm.
constexpr int64_t kBlasBufferBytes = 129 << 20;
// OpenBLAS's threaded routines allocate tables of tasks, and call `exit` if they cannot.
constexpr int64_t kTableBytes = 3 << 20;

struct BlasLibrary {
  void* handle;
  // This says whether the library looks for symbols in itself before it looks in the host.
  bool binds_to_itself;
};

// A library that binds to itself also binds to the C library's allocator. It would then free memory
// that came from the host's replacement, such as jemalloc or a sanitizer.
bool has_standard_allocator() {
  void* c_library = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
  return c_library != nullptr && dlsym(c_library, "free") == dlsym(RTLD_DEFAULT, "free");
}

// Returns whether the BLAS that `handle` finds has 64-bit integers. The length below is 3 in its
// first 32 bits, and negative as a whole, for which BLAS reads nothing and answers 0.
bool has_wide_integers(void* handle) {
  using Isamax = int(const int64_t* length, const float* values, const int64_t* step);
  auto* index_of_largest = reinterpret_cast<Isamax*>(dlsym(handle, "isamax_"));
  const int64_t length = 3 - (int64_t{1} << 32);
  const std::array<float, 3> values = {1, 2, 1};
  const int64_t step = 1;
  return index_of_largest != nullptr && index_of_largest(&length, values.data(), &step) == 0;
}

BlasLibrary load() {
  require_part("BLAS", OptionalPart::kOpenblas);
  if (void* loaded = dlopen(kLibraryName, RTLD_LAZY | RTLD_NOLOAD)) return {loaded, false};
  // A host that links its BLAS statically has only the routines that it uses.
  const bool host_has_blas =
      std::ranges::any_of(std::array{"isamax_", "xerbla_", "lsame_", "sgemm_", "dgemm_"},
                          [](const char* name) { return dlsym(RTLD_DEFAULT, name) != nullptr; });
  const bool binds_to_itself = host_has_blas && has_standard_allocator();
  require_addresses(kLibraryBytes, "OpenBLAS");
  // OpenBLAS counts the cores that the loading thread may run on.
  cpu_set_t cores = cores_of_rank();
  if (address_limit() != kNoLimit) {
    cores = {};
    CPU_SET(sched_getcpu(), &cores);
  }
  void* library = nullptr;
  run_on_cores(cores, [&] {
    // Lazy binding would reach a BLAS that the host loads later.
    library = dlopen(kLibraryName, RTLD_NOW | (binds_to_itself ? RTLD_DEEPBIND : 0));
  });
  if (library == nullptr) {
    fail(ErrorCode::kUnavailable,
         "cannot load OpenBLAS (%s); install it, or add its folder to LD_LIBRARY_PATH", dlerror());
  }
  return {library, binds_to_itself};
}

const BlasLibrary& library() {
  static const BlasLibrary kLibrary = load();
  return kLibrary;
}

class BlasState {
 public:
  static BlasState& instance() {
    static BlasState state;
    return state;
  }

  // Asking for the limit costs as much as a small product, so the last answer stands until a call
  // may need another thread or buffer.
  bool is_limited_for(int threads) {
    const std::lock_guard lock(mutex_);
    if (is_limited_ || !has_callers_buffer_ || threads > started_ || users_ > 0)
      is_limited_ = address_limit() != kNoLimit;
    return is_limited_;
  }

  void enter(int threads, bool is_limited) {
    const std::lock_guard lock(mutex_);
    if (users_ == 0) {
      hosts_threads_ = get_threads_();
      started_ = std::max(started_, hosts_threads_);
      if (is_limited)
        threads = threads_within_address_limit(threads, kBlasBufferBytes + thread_stack_bytes());
      if (is_limited || !has_callers_buffer_) reserve_for(threads);
      if (threads > started_) {
        start_unbound_threads([&] { set_threads_(threads); });
      } else if (threads != hosts_threads_) {
        set_threads_(threads);
      }
      started_ = std::max(started_, threads);
    }
    ++users_;
  }

  void leave() {
    const std::lock_guard lock(mutex_);
    if (--users_ == 0 && hosts_threads_ != get_threads_()) set_threads_(hosts_threads_);
  }

  // Calls that overlap need a buffer each, so under a limit this mutex makes them take turns.
  std::mutex call_mutex;

 private:
  // A buffer stays mapped once it is freed. So those of the caller and of new threads are mapped
  // here, before anything else can take the room that was found for them.
  void reserve_for(int threads) {
    const int added = std::max(threads - started_, 0);
    const int missing = added + (has_callers_buffer_ ? 0 : 1);
    require_addresses(missing * kBlasBufferBytes + added * thread_stack_bytes() + kTableBytes,
                      "OpenBLAS's buffers");
    if (missing == 0 || take_buffer_ == nullptr || free_buffer_ == nullptr) return;
    std::vector<void*> buffers(added + 1);
    for (void*& buffer : buffers) buffer = take_buffer_(0);
    for (void* buffer : buffers) free_buffer_(buffer);
    has_callers_buffer_ = true;
  }

  int (*get_threads_)() = openblas_function<int()>("openblas_get_num_threads");
  void (*set_threads_)(int) = openblas_function<void(int)>("openblas_set_num_threads");
  // These two are not in OpenBLAS's public interface. Without them, every call looks for room.
  void* (*take_buffer_)(int) = reinterpret_cast<void* (*)(int)>(dlsym(library().handle,
                                                                      "blas_memory_alloc"));
  void (*free_buffer_)(void*) = reinterpret_cast<void (*)(void*)>(dlsym(library().handle,
                                                                        "blas_memory_free"));

  std::mutex mutex_;
  int users_ = 0;
  int hosts_threads_ = 0;
  int started_ = 1;  // OpenBLAS has had at most this many threads, the caller included.
  bool has_callers_buffer_ = false;
  bool is_limited_ = false;
};

}  // namespace

bool can_use_openblas() {
  static const bool kCanUse = has_part(OptionalPart::kOpenblas) &&
                              !has_wide_integers(library().handle) &&
                              (library().binds_to_itself || !has_wide_integers(RTLD_DEFAULT));
  return kCanUse;
}

void* openblas_symbol(const char* name) {
  void* address = dlsym(library().handle, name);
  if (address == nullptr) {
    fail(ErrorCode::kUnavailable, "%s has no %s; install an OpenBLAS with CBLAS and LAPACK",
         kLibraryName, name);
  }
  return address;
}

BlasCall::BlasCall() {
  BlasState& state = BlasState::instance();
  const int threads = kernel_threads();
  const bool is_limited = state.is_limited_for(threads);
  if (is_limited) lock_ = std::unique_lock(state.call_mutex);
  state.enter(threads, is_limited);
}

BlasCall::~BlasCall() { BlasState::instance().leave(); }

}  // namespace shardtensor::internal::cpu
