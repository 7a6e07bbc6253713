#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

TEST_CASE("freed memory is aligned, counted and reused") {
  for (const int64_t bytes : {int64_t{0}, int64_t{512}, int64_t{513}, 2 * kMiB, 5 * kMiB + 1}) {
    const int64_t in_use = memory_stats().bytes_in_use;
    Tensor tensor = Tensor::zeros({bytes}, DType::kUInt8);
    CHECK(reinterpret_cast<uintptr_t>(tensor.raw_data()) % 64 == 0);
    CHECK(memory_stats().bytes_in_use == in_use + (bytes > 512 ? bytes : 0));
    tensor = Tensor();
    CHECK(memory_stats().bytes_in_use == in_use);
    const int64_t asked = memory_stats().system_allocations;
    tensor = Tensor::zeros({bytes}, DType::kUInt8);
    CHECK(memory_stats().system_allocations == asked);
  }
}

TEST_CASE("the cache is bounded, keeps the newest blocks and can be released") {
  set_memory_cache_limit(20 * kMiB);
  for (int64_t size = 1; size <= 30; ++size) {
    Tensor::empty({size * kMiB}, DType::kUInt8);
    CHECK(memory_stats().bytes_cached <= 20 * kMiB);
  }
  CHECK(memory_stats().bytes_cached == 20 * kMiB);
  release_cached_memory();
  CHECK(memory_stats().bytes_cached == 0);
  set_memory_cache_limit(1024 * kMiB);
}

TEST_CASE("a tensor that grows and shrinks leaves few blocks in the cache") {
  release_cached_memory();
  const int64_t asked = memory_stats().system_allocations;
  for (int64_t step = 0; step < 256; ++step)
    Tensor::empty({(64 - std::abs(step % 128 - 64)) * kMiB / 4 + kMiB}, DType::kUInt8);
  CHECK(memory_stats().bytes_cached < 2 * 18 * kMiB);
  CHECK(memory_stats().system_allocations - asked < 64);
}

TEST_CASE("a size that cannot be had is an error") {
  EXPECT_ERROR(Tensor::empty({int64_t{1} << 55}, DType::kUInt8), "cannot allocate");
  EXPECT_ERROR(Tensor::empty({int64_t{1} << 31, int64_t{1} << 31}, DType::kFloat32), "overflows");
  EXPECT_ERROR(Tensor::empty({2, -1}, DType::kFloat32), "[2, -1]", "negative");
  EXPECT_ERROR(Shape::filled(17, 1), "17", "16");
}

}  // namespace
}  // namespace shardtensor::test
