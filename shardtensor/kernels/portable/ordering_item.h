#pragma once

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/ordering.h"

namespace shardtensor::internal {

/// Advances each of the `cursors`, which starts at a sorted run of `length` words, past the words
/// that precede its key. The searches have no branches, so that their loads overlap.
template <typename Word, int kCount>
SHARDTENSOR_FN void skip_preceding(const KeyOrder& order, const Word* (&cursors)[kCount],
                                   int64_t length, const Word (&keys)[kCount], bool counts_equal) {
  for (; length > 0; length /= 2) {
    for (int search = 0; search < kCount; ++search) {
      const Word key = order.key_of(cursors[search][length / 2]);
      const bool precedes = counts_equal ? key <= keys[search] : key < keys[search];
      cursors[search] += (length - length / 2) & -int64_t{precedes};
    }
  }
}

/// Runs the search for `kCount` consecutive needles.
template <typename Word, int kCount>
SHARDTENSOR_FN void search_needles(const CompactArgs<Ordering>& args, int64_t first) {
  const Ordering& search = args.operation;
  const int64_t* needle_lines = args.array<int64_t>(Ordering::kNeedleLines);
  const Word* lines[kCount];
  const Word* cursors[kCount];
  Word keys[kCount];
  for (int i = 0; i < kCount; ++i) {
    const int64_t line =
        needle_lines != nullptr ? needle_lines[first + i] : (first + i) / search.out_length;
    cursors[i] = lines[i] = args.array<Word>(Ordering::kIn) + line * search.length;
    keys[i] = search.needle_order.key_of(args.array<Word>(Ordering::kNeedles)[first + i]);
  }
  skip_preceding(search.order, cursors, search.length, keys, search.counts_equal);
  int64_t* positions = args.array<int64_t>(Ordering::kOutPositions) + first;
  for (int i = 0; i < kCount; ++i) positions[i] = search.first_position + (cursors[i] - lines[i]);
}

/// Among equal keys, the words of the first run come first.
template <typename Word>
SHARDTENSOR_FN void merge_word(const CompactArgs<Ordering>& args, int64_t item) {
  const Ordering& merge = args.operation;
  const auto lesser = [](int64_t a, int64_t b) { return a < b ? a : b; };
  const int64_t line = item / merge.length;
  const int64_t index = item % merge.length;
  const int64_t pair = index / merge.pair_length;
  const int64_t begin = pair * merge.pair_length;
  const int64_t middle = lesser(begin + merge.run_length, merge.length);
  const int64_t end = lesser(begin + merge.pair_length, merge.length);
  const bool is_second = index >= middle;
  const Word* words = args.array<Word>(Ordering::kIn) + line * merge.length;
  const Word* other_run = words + (is_second ? begin : middle);
  const Word* cursor[1] = {other_run};
  const Word key[1] = {merge.order.key_of(words[index])};
  skip_preceding(merge.order, cursor, is_second ? middle - begin : end - middle, key, is_second);
  const int64_t place = index - (is_second ? middle : begin) + (cursor[0] - other_run);
  if (place >= merge.kept) return;

  const int64_t target =
      line * merge.out_length + pair * lesser(merge.pair_length, merge.kept) + place;
  args.array<Word>(Ordering::kOut)[target] = words[index];
  if (args.data[Ordering::kOutPositions] == nullptr) return;
  const int64_t* positions = args.array<int64_t>(Ordering::kInPositions);
  args.array<int64_t>(Ordering::kOutPositions)[target] =
      positions != nullptr ? positions[item] : merge.first_position + index;
}

SHARDTENSOR_FN inline void ordering_item(const CompactArgs<Ordering>& args, int64_t item) {
  const bool is_wide = args.dtype == DType::kUInt64;
  if (args.operation.pass == Ordering::Pass::kMerge) {
    is_wide ? merge_word<uint64_t>(args, item) : merge_word<uint32_t>(args, item);
  } else {
    is_wide ? search_needles<uint64_t, 1>(args, item) : search_needles<uint32_t, 1>(args, item);
  }
}

}  // namespace shardtensor::internal
