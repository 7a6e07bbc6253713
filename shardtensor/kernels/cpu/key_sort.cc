#include "shardtensor/kernels/cpu/key_sort.h"

#include <algorithm>
#include <type_traits>

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HIGHWAY
#include <hwy/contrib/sort/vqsort.h>
#endif

namespace shardtensor::internal::cpu {
namespace {

template <typename Key>
void sort_with_best_library(std::span<Key> keys) {
#if SHARDTENSOR_WITH_HIGHWAY
  // A call of Highway's sort has a fixed cost that a few keys do not repay.
  constexpr size_t kFewKeys = 32;
  if (keys.size() <= kFewKeys) return std::sort(keys.begin(), keys.end());
  // Later releases prefer the function `VQSort`, which Highway 1.0.3 lacks.
  using Lane = std::conditional_t<std::is_same_v<Key, WideKey>, hwy::uint128_t, Key>;
  const hwy::Sorter sorter;
  sorter(reinterpret_cast<Lane*>(keys.data()), keys.size(), hwy::SortAscending());
#else
  std::sort(keys.begin(), keys.end());
#endif
}

}  // namespace

void sort_keys(std::span<uint32_t> keys) { sort_with_best_library(keys); }
void sort_keys(std::span<uint64_t> keys) { sort_with_best_library(keys); }
void sort_keys(std::span<WideKey> keys) { sort_with_best_library(keys); }

}  // namespace shardtensor::internal::cpu
