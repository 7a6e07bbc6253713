#pragma once

#include <cstdint>

namespace shardtensor::test {

/// How often this thread has called `operator new`.
int64_t heap_allocations();

}  // namespace shardtensor::test
