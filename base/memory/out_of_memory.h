#pragma once

#include <cstdint>
#include <optional>

#include "shardtensor/base/error.h"

namespace shardtensor::internal {

/// Throws `kOutOfMemory`, saying that `bytes` were needed for `purpose`, such as "a tensor".
[[noreturn]] void fail_out_of_memory(int64_t bytes, const char* purpose);

/// Returns the error of this thread's last `fail_out_of_memory`, if that exception is still in
/// flight. A destructor has no other way to learn which exception is unwinding the stack.
std::optional<Error> out_of_memory_in_flight();

/// Throws `kOutOfMemory` unless `bytes` more can be mapped, once the pool has given up its cache.
/// Call it before a library that aborts or hangs when an allocation fails.
void require_addresses(int64_t bytes, const char* purpose);

/// Throws `kOutOfMemory` unless `bytes` more fit in the process's control groups, once the pool has
/// given up its cache. Call it before filling much memory that is not from the pool.
void require_group_memory(int64_t bytes, const char* purpose);

}  // namespace shardtensor::internal
