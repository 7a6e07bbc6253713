#include "shardtensor/base/memory/out_of_memory.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {
namespace {

// Working arrays below this size are not worth reading the state of control groups for.
constexpr size_t kLargeArray = 4 << 20;

// A reserve of this size is freed when an allocation fails, so that even a full heap has room to
// report the failure to the other ranks.
constexpr size_t kEmergencyBytes = 64 << 10;
std::atomic<void*> emergency_reserve = std::malloc(kEmergencyBytes);

// Live exceptions of this class link themselves into a list, which allocates nothing. A
// thread-local object would allocate, and the C library aborts if it cannot register that object's
// destructor.
class OutOfMemory final : public Error {
 public:
  explicit OutOfMemory(const Error& error) : Error(error) {
    const std::lock_guard lock(mutex);
    older_ = std::exchange(newest, this);
  }
  OutOfMemory(const OutOfMemory& other) : OutOfMemory(static_cast<const Error&>(other)) {}
  OutOfMemory& operator=(const OutOfMemory&) = delete;
  ~OutOfMemory() override {
    const std::lock_guard lock(mutex);
    OutOfMemory** link = &newest;
    while (*link != this) link = &(*link)->older_;
    *link = older_;
    if (newest == nullptr) std::free(emergency_reserve.exchange(std::malloc(kEmergencyBytes)));
  }

  static std::optional<Error> of_this_thread() {
    const std::lock_guard lock(mutex);
    for (const OutOfMemory* error = newest; error != nullptr; error = error->older_) {
      if (error->thread_ == std::this_thread::get_id()) return *error;
    }
    return {};
  }

 private:
  static inline std::mutex mutex;
  static inline OutOfMemory* newest = nullptr;

  OutOfMemory* older_;
  std::thread::id thread_ = std::this_thread::get_id();
};

// This error is made at start-up, for when there is no memory even for a message.
const Error& last_resort =
    *new Error(ErrorCode::kOutOfMemory,
               "no memory is left; use more ranks, smaller tensors or a higher limit");

// Abseil's formatting ends the process if its string cannot grow, so this class formats on the
// stack.
class ErrorText {
 public:
  template <typename... Args>
  void add(const absl::FormatSpec<Args...>& format, const Args&... args) {
    const size_t used = std::strlen(text_.data());
    absl::SNPrintF(text_.data() + used, text_.size() - used, format, args...);
  }
  const char* text() const { return text_.data(); }

 private:
  std::array<char, 512> text_ = {};
};

}  // namespace

void fail_out_of_memory(int64_t bytes, const char* purpose) {
  const char* call = thread_context.call_name;
  const ScopedValue<const char*> plain_new(thread_context.call_name, nullptr);
  std::free(emergency_reserve.exchange(nullptr));
  ErrorText message;
  if (call != nullptr) message.add("%s: ", call);
  bytes > 0 ? message.add("cannot allocate %d bytes", bytes)
            : message.add("cannot allocate memory");
  message.add(" for %s, with %d bytes of tensors in use", purpose,
              Pool::global().stats().bytes_in_use);
  if (const int64_t limit = address_limit(); limit != kNoLimit)
    message.add(", under a limit of %d bytes of addresses (ulimit)", limit);
  if (const MemoryGroups::Room room = Pool::global().room(); room.total != kNoLimit) {
    message.add(", in a control group with %d of %d bytes free", std::max<int64_t>(room.free, 0),
                room.total);
  }
  message.add("; use more ranks, smaller tensors or a higher limit");
  try {
    throw OutOfMemory({ErrorCode::kOutOfMemory, message.text()});
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(last_resort);
  }
}

std::optional<Error> out_of_memory_in_flight() { return OutOfMemory::of_this_thread(); }

void require_addresses(int64_t bytes, const char* purpose) {
  if (address_limit() == kNoLimit || can_map(bytes)) return;
  Pool::global().release_cache();
  if (!can_map(bytes)) fail_out_of_memory(bytes, purpose);
}

void require_group_memory(int64_t bytes, const char* purpose) {
  if (!Pool::global().make_room(bytes)) fail_out_of_memory(bytes, purpose);
}

// The linker's --wrap=_Znwm sends the calls of `operator new` in the objects that it links to
// `checked_new`, and those of `real_new` to the real one. So every container of the library is
// covered, and the host keeps its own `operator new` and its `new_handler`.
[[gnu::weak]] void* real_new(size_t bytes) __asm__("__real__Znwm");
void* checked_new(size_t bytes) __asm__("__wrap__Znwm");

namespace {

[[gnu::cold, gnu::noinline]] void* large_or_second_new(size_t bytes) {
  constexpr const char* kPurpose = "a working array";
  if (thread_context.call_name == nullptr) return real_new(bytes);
  const auto wanted = static_cast<int64_t>(std::min<size_t>(bytes, Pool::kLargestRequest));
  if (bytes >= kLargeArray) require_group_memory(wanted, kPurpose);
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      return real_new(bytes);
    } catch (const std::bad_alloc&) {
      Pool::global().release_cache();
    }
  }
  fail_out_of_memory(wanted, kPurpose);
}

}  // namespace

void* checked_new(size_t bytes) {
  try {
    if (bytes < kLargeArray) return real_new(bytes);
  } catch (const std::bad_alloc&) {
    if (thread_context.call_name == nullptr) throw;
  }
  return large_or_second_new(bytes);
}

}  // namespace shardtensor::internal
