#include "shardtensor/base/memory/first_touch.h"

#include <algorithm>
#include <span>

#include "shardtensor/base/memory/shared_heap.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

using internal::kHugePage;

constexpr int64_t kArmPage = 64 << 10;

// Returns where the shares of four threads end.
std::vector<int64_t> ends_of_shares(int64_t bytes, int64_t capacity, int64_t page_bytes) {
  const internal::ParallelRunner earlier = internal::set_page_threads(
      [](int64_t count, int64_t most_threads, absl::FunctionRef<void(int64_t, int64_t)> fn) {
        const int64_t threads = std::min<int64_t>(most_threads, 4);
        for (int64_t part = 0; part < threads; ++part)
          fn(count * part / threads, count * (part + 1) / threads);
      });
  std::vector<int64_t> ends;
  internal::for_each_share(bytes, capacity, page_bytes, [&](int64_t begin, int64_t end) {
    EXPECT_EQ(begin, ends.empty() ? 0 : ends.back());
    ends.push_back(end);
  });
  internal::set_page_threads(earlier);
  return ends;
}

TEST_CASE("threads share the pages of a block as they would its tensor") {
  constexpr int64_t kHuge = kHugePage;
  EXPECT_EQ(ends_of_shares(16 * kHuge + 64, 18 * kHuge, kHuge),
            {4 * kHuge, 8 * kHuge, 12 * kHuge, 18 * kHuge});
  EXPECT_EQ(ends_of_shares(2 * kHuge + 64, 2 * kHuge, kHuge), {kHuge, 2 * kHuge});
  EXPECT_EQ(ends_of_shares(11 * kArmPage + 64, 12 * kArmPage, kArmPage),
            {6 * kArmPage, 12 * kArmPage});
  EXPECT_EQ(ends_of_shares(100000, 2 * kArmPage, kArmPage), {2 * kArmPage});
}

TEST_CASE("the shared heap serves small and large blocks on pages of 64 KiB") {
  CHECK(internal::has_usual_huge_pages(4 << 10));
  CHECK(!internal::has_usual_huge_pages(16 << 10));
  CHECK(!internal::has_usual_huge_pages(kArmPage));
  const auto heap = internal::SharedHeap::make(kArmPage);
  if (heap == nullptr) return skip("no shared memory");
  std::vector<std::span<char>> blocks;
  for (const int64_t bytes :
       {int64_t{9000}, kArmPage + 1, kHugePage, int64_t{1}, 3 * kHugePage + 5000, kArmPage}) {
    auto* memory = static_cast<char*>(heap->allocate(bytes));
    REQUIRE(memory != nullptr);
    CHECK(reinterpret_cast<intptr_t>(memory) % kArmPage == 0);
    std::ranges::fill(blocks.emplace_back(memory, bytes), 'x');
  }
  // Releasing a block zeroes all of its pages, and has to spare those of the others.
  for (const std::span<char> block : blocks) {
    CHECK(std::ranges::count(block, 'x') == std::ssize(block));
    heap->release(block.data(), std::ssize(block));
  }
  CHECK(heap->allocate(8 * kHugePage) == heap->start());
}

}  // namespace
}  // namespace shardtensor::test
