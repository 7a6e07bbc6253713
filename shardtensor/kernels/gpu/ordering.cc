#include <algorithm>

#include "shardtensor/base/gpu/kernel.h"
#include "shardtensor/kernels/gpu/kernels.h"

namespace shardtensor::internal::gpu {
namespace {

void launch_ordering(const CompactArgs<Ordering>& args) {
  cuda::launch(cuda::Kernel::kOrdering, &args, ceil_div(args.item_count, cuda::kThreadsPerBlock),
               args.device);
}

// Each pass merges the runs in pairs, starting from single words. No run grows beyond the number of
// words that are kept, and from then on each pass has half the work of the one before.
void sort_by_merging(const CompactArgs<Ordering>& sort) {
  const int64_t lines = sort.item_count / sort.operation.length;
  const bool has_positions = sort.data[Ordering::kOutPositions] != nullptr;
  CompactArgs<Ordering> args = sort;
  Ordering& merge = args.operation;
  merge.pass = Ordering::Pass::kMerge;
  merge.run_length = 1;
  // These hold the results of the last two passes.
  Tensor words[2];
  Tensor positions[2];
  for (int turn = 0;; turn = 1 - turn) {
    merge.pair_length = 2 * merge.run_length;
    const int64_t merged_length = std::min(merge.pair_length, merge.kept);
    merge.out_length = merge.length / merge.pair_length * merged_length +
                       std::min(merge.length % merge.pair_length, merge.kept);
    args.item_count = lines * merge.length;
    if (merge.pair_length >= merge.length) break;
    if (!words[turn].defined()) {
      words[turn] = Tensor::empty({lines, merge.out_length}, args.dtype, args.device);
      if (has_positions)
        positions[turn] = Tensor::empty(words[turn].shape(), DType::kInt64, args.device);
    }
    args.data[Ordering::kOut] = address_of(words[turn]);
    args.data[Ordering::kOutPositions] = address_of(positions[turn]);
    launch_ordering(args);
    args.data[Ordering::kIn] = args.data[Ordering::kOut];
    args.data[Ordering::kInPositions] = args.data[Ordering::kOutPositions];
    merge.length = merge.out_length;
    merge.run_length = merged_length;
  }
  for (const int array : {Ordering::kOut, Ordering::kOutPositions})
    args.data[array] = sort.data[array];
  launch_ordering(args);
}

}  // namespace

void order_lines(const CompactArgs<Ordering>& args) {
  args.operation.pass == Ordering::Pass::kSort ? sort_by_merging(args) : launch_ordering(args);
}

}  // namespace shardtensor::internal::gpu
