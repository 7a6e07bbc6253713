#include <algorithm>
#include <cstring>
#include <span>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/sparse_item.h"

namespace shardtensor::internal::cpu {
namespace {

using SparseRuns = std::span<const SparseWork::Run>;

// The values and columns are prefetched this many entries ahead.
constexpr int64_t kEntriesAhead = 512;

template <typename Fn>
void for_each_sparse_row(SparseRuns runs, Fn fn) {
  for (const SparseWork::Run& run : runs) {
    for (int64_t slot = run.first_slot; slot < (&run + 1)->first_slot; ++slot)
      fn(sparse_row(&run, slot));
  }
}

// Multiplies a vector by the slice whose rows start at `slot`, and whose entries start at `entry`.
// The block has entries up to `last_entry`, at least.
template <typename T, bool kHasPlaces>
void multiply_slice(const SparseArrays<T>& arrays, int64_t slot, int64_t entry, int64_t length,
                    int64_t last_entry) {
  using Lanes [[gnu::vector_size(kSliceRows * sizeof(T))]] = T;
  const auto gather = [](Lanes& lanes, const T* elements, const int32_t* at) {
    lanes = Lanes{elements[at[0]], elements[at[1]], elements[at[2]], elements[at[3]]};
  };
  Lanes sums = {};
  if (arrays.adds) gather(sums, arrays.by_row, arrays.rows + slot);
  for (const int64_t end = entry + kSliceRows * length; entry < end; entry += kSliceRows) {
    Lanes values;
    Lanes factors;
    if constexpr (kHasPlaces) {
      gather(values, arrays.values, arrays.places + entry);
      __builtin_prefetch(arrays.places + entry + 2 * kEntriesAhead);
      __builtin_prefetch(arrays.values +
                         arrays.places[std::min(entry + kEntriesAhead, last_entry)]);
    } else {
      std::memcpy(&values, arrays.values + entry, sizeof values);
      __builtin_prefetch(arrays.values + entry + kEntriesAhead);
    }
    __builtin_prefetch(arrays.columns + entry + kEntriesAhead);
    gather(factors, arrays.by_column, arrays.columns + entry);
    sums += values * factors;
  }
  for (int lane = 0; lane < kSliceRows; ++lane)
    arrays.by_row[arrays.rows[slot + lane]] = sums[lane];
}

// `arrays` is a copy, whose assignments tell the compiler which members are constants.
template <typename T, bool kHasPlaces>
void multiply_vector(SparseArrays<T> arrays, SparseRuns runs) {
  arrays.width = 1;
  if (!kHasPlaces) arrays.places = nullptr;
  const int64_t last_entry = runs.data()[runs.size()].first_entry - 1;
  for (const SparseWork::Run& run : runs) {
    const int64_t end = (&run + 1)->first_slot;
    const int64_t length = run.length;
    int64_t slot = run.first_slot;
    int64_t entry = run.first_entry;
    for (; slot + kSliceRows <= end; slot += kSliceRows, entry += kSliceRows * length)
      multiply_slice<T, kHasPlaces>(arrays, slot, entry, length, last_entry);
    for (; slot < end; ++slot, entry += length)
      arrays.template multiply<1>({slot, entry, 1, length}, 0);
  }
}

template <typename T>
void multiply_matrix(const SparseArrays<T> arrays, SparseRuns runs) {
  constexpr int kWidest = 128 / sizeof(T);
  for_each_sparse_row(runs, [&](const SparseRow& row) {
    int64_t first = 0;
    for (; first + kWidest <= arrays.width; first += kWidest)
      arrays.template multiply<kWidest>(row, first);
    for (; first + 4 <= arrays.width; first += 4) arrays.template multiply<4>(row, first);
    if (arrays.width - first == 3) arrays.template multiply<3>(row, first);
    if (arrays.width - first == 2) arrays.template multiply<2>(row, first);
    if (arrays.width - first == 1) arrays.template multiply<1>(row, first);
  });
}

template <typename T>
SHARDTENSOR_ALSO_IN_AVX2 void multiply_real_vector(const SparseArrays<T>& arrays, SparseRuns runs) {
  arrays.places != nullptr ? multiply_vector<T, true>(arrays, runs)
                           : multiply_vector<T, false>(arrays, runs);
}

template <typename T>
void work_on_runs(const CompactArgs<SparseWork>& args, SparseRuns runs) {
  const SparseArrays<T> arrays(args);
  if (args.operation.mode == SparseWork::Mode::kSample)
    return for_each_sparse_row(runs, [arrays](const SparseRow& row) { arrays.sample(row); });
  if constexpr (std::is_floating_point_v<T>) {
    if (arrays.width == 1) return multiply_real_vector(arrays, runs);
  }
  multiply_matrix(arrays, runs);
}

}  // namespace

// Threads share out the runs by their numbers of rows and entries.
void sparse(const CompactArgs<SparseWork>& args) {
  const auto* first = args.array<SparseWork::Run>(SparseWork::kRuns);
  const SparseRuns runs(first, args.operation.runs);
  const auto cost_before = [](const SparseWork::Run& run) {
    return int64_t{run.first_slot} + run.first_entry;
  };
  const int64_t cost = cost_before(first[runs.size()]);
  parallel_for(cost, cost * args.operation.width, [&](int64_t begin, int64_t end) {
    const SparseRuns share(std::ranges::lower_bound(runs, begin, {}, cost_before),
                           std::ranges::lower_bound(runs, end, {}, cost_before));
    dispatch_sparse(args.dtype, [&]<typename T>(T) { work_on_runs<T>(args, share); });
  });
}

}  // namespace shardtensor::internal::cpu
