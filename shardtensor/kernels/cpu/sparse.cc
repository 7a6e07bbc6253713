#include <algorithm>
#include <span>

#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/sparse_item.h"

namespace shardtensor::internal::cpu {
namespace {

using SparseRuns = std::span<const SparseWork::Run>;

// Rows of one length go through their entries together, which overlaps their chains of additions.
constexpr int kRowsAtOnce = 4;

// Calls `many` on groups of `kRowsAtOnce` rows, and `one` on the other rows. Both take a slot, its
// first entry and its length.
template <typename Many, typename One>
void for_each_sparse_row(SparseRuns runs, Many many, One one) {
  for (const SparseWork::Run& run : runs) {
    const int64_t end = (&run + 1)->first_slot;
    const int64_t length = run.length;
    int64_t slot = run.first_slot;
    int64_t entry = run.first_entry;
    for (; slot + kRowsAtOnce <= end; slot += kRowsAtOnce, entry += kRowsAtOnce * length)
      many(slot, entry, length);
    for (; slot < end; ++slot, entry += length) one(slot, entry, length);
  }
}

// The assignments tell the compiler which of the arrays' members are constants.
template <typename T, bool kHasPlaces>
[[gnu::flatten, gnu::noinline]] void multiply_vector(SparseArrays<T> arrays, SparseRuns runs) {
  arrays.width = 1;
  if (!kHasPlaces) arrays.places = nullptr;
  for_each_sparse_row(
      runs,
      [&](int64_t slot, int64_t entry, int64_t length) {
        arrays.template multiply<kRowsAtOnce, 1>(slot, entry, length, 0);
      },
      [&](int64_t slot, int64_t entry, int64_t length) {
        arrays.template multiply<1, 1>(slot, entry, length, 0);
      });
}

template <typename Fn>
void for_each_sparse_row(SparseRuns runs, Fn fn) {
  for (const SparseWork::Run& run : runs) {
    int64_t entry = run.first_entry;
    for (int64_t slot = run.first_slot; slot < (&run + 1)->first_slot; ++slot, entry += run.length)
      fn(slot, entry, run.length);
  }
}

template <typename T>
[[gnu::flatten, gnu::noinline]] void multiply_matrix(const SparseArrays<T> arrays,
                                                     SparseRuns runs) {
  constexpr int kWidest = 128 / sizeof(T);
  for_each_sparse_row(runs, [&](int64_t slot, int64_t entry, int64_t length) {
    int64_t first = 0;
    for (; first + kWidest <= arrays.width; first += kWidest)
      arrays.template multiply<1, kWidest>(slot, entry, length, first);
    for (; first + 4 <= arrays.width; first += 4)
      arrays.template multiply<1, 4>(slot, entry, length, first);
    if (arrays.width - first == 3) arrays.template multiply<1, 3>(slot, entry, length, first);
    if (arrays.width - first == 2) arrays.template multiply<1, 2>(slot, entry, length, first);
    if (arrays.width - first == 1) arrays.template multiply<1, 1>(slot, entry, length, first);
  });
}

template <typename T>
void work_on_runs(const CompactArgs<SparseWork>& args, SparseRuns runs) {
  const SparseArrays<T> arrays(args);
  if (args.operation.mode == SparseWork::Mode::kSample) {
    for_each_sparse_row(runs, [arrays](int64_t slot, int64_t entry, int64_t length) {
      arrays.sample(slot, entry, length);
    });
  } else if (arrays.width != 1) {
    multiply_matrix(arrays, runs);
  } else {
    arrays.places != nullptr ? multiply_vector<T, true>(arrays, runs)
                             : multiply_vector<T, false>(arrays, runs);
  }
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
