#include <algorithm>
#include <bit>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/line_sort.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/ordering_item.h"

namespace shardtensor::internal::cpu {
namespace {

// Each step of a merge waits for the one before. So a chunk of the result is cut into several
// streams, whose steps the processor overlaps.
constexpr int kMergeStreams = 4;
constexpr int kMergeSteps = 496;
constexpr int kMergeChunk = kMergeStreams * kMergeSteps;

// Returns how many of the first `count` words of two merged runs come from the run `a`.
template <typename Word>
int64_t share_of_first_run(const KeyOrder& order, std::span<const Word> a, std::span<const Word> b,
                           int64_t count) {
  int64_t low = std::max<int64_t>(count - std::ssize(b), 0);
  int64_t high = std::min<int64_t>(count, std::ssize(a));
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (order.key_of(a[middle]) <= order.key_of(b[count - 1 - middle])) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Sets `sources` to the index in `keys` of each word of a whole chunk. `keys` has the chunk's
// `share` of the first run and then that of the second, each followed by its run's next key.
template <typename Word>
void merge_in_streams(const Word* keys, int64_t share, uint32_t* sources) {
  const std::span a(keys, share);
  const std::span b(keys + share + 1, kMergeChunk - share);
  uint32_t in_a[kMergeStreams];
  uint32_t in_b[kMergeStreams];
  for (int stream = 0; stream < kMergeStreams; ++stream) {
    const int64_t earlier = share_of_first_run({}, a, b, stream * kMergeSteps);
    in_a[stream] = static_cast<uint32_t>(earlier);
    in_b[stream] = static_cast<uint32_t>(share + 1 + stream * kMergeSteps - earlier);
  }
  for (int step = 0; step < kMergeSteps; ++step) {
    for (int stream = 0; stream < kMergeStreams; ++stream) {
      const uint32_t takes_b = keys[in_b[stream]] < keys[in_a[stream]] ? 1 : 0;
      sources[stream * kMergeSteps + step] =
          in_a[stream] + ((in_b[stream] - in_a[stream]) & (0 - takes_b));
      in_b[stream] += takes_b;
      in_a[stream] += 1 - takes_b;
    }
  }
}

// Fills the places from `begin` up to `end` of the merge of one pair of runs.
template <typename Word>
void merge_places(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  const KeyOrder order = args.operation.order;
  const int64_t middle = args.operation.run_length;
  const int64_t length = args.operation.length;
  const Word* in = args.array<Word>(Ordering::kIn);
  const auto run = [in](int64_t first, int64_t last) { return std::span(in + first, in + last); };
  int64_t next_a = share_of_first_run(order, run(0, middle), run(middle, length), begin);
  int64_t next_b = middle + begin - next_a;
  Word keys[kMergeChunk + 2];
  uint32_t sources[kMergeChunk];
  for (int64_t place = begin; place < end; place += kMergeChunk) {
    const int64_t count = std::min<int64_t>(kMergeChunk, end - place);
    const int64_t of_a = share_of_first_run(order, run(next_a, middle), run(next_b, length), count);
    const int64_t of_b = count - of_a;
    const bool is_mixed = of_a != 0 && of_b != 0;
    if (is_mixed) {
      const bool has_next_keys = next_a + of_a < middle && next_b + of_b < length;
      const int64_t extra = has_next_keys ? 1 : 0;
      for (int64_t i = 0; i < of_a + extra; ++i) keys[i] = order.key_of(in[next_a + i]);
      for (int64_t i = 0; i < of_b + extra; ++i) keys[of_a + 1 + i] = order.key_of(in[next_b + i]);
      if (has_next_keys && count == kMergeChunk) {
        merge_in_streams(keys, of_a, sources);
      } else {
        for (int64_t i = 0, a = 0, b = of_a + 1; i < count; ++i) {
          const bool takes_b = a == of_a || (b <= count && keys[b] < keys[a]);
          sources[i] = static_cast<uint32_t>(takes_b ? b++ : a++);
        }
      }
    }
    const auto copy_chunk = [&]<typename T>(T* to, const T* from) {
      if (!is_mixed) {
        std::copy_n(from + (of_a != 0 ? next_a : next_b), count, to + place);
        return;
      }
      T staged[kMergeChunk + 1];
      std::copy_n(from + next_a, of_a, staged);
      std::copy_n(from + next_b, of_b, staged + of_a + 1);
      for (int64_t i = 0; i < count; ++i) to[place + i] = staged[sources[i]];
    };
    copy_chunk(args.array<Word>(Ordering::kOut), in);
    if (auto* positions = args.array<int64_t>(Ordering::kOutPositions))
      copy_chunk(positions, args.array<const int64_t>(Ordering::kInPositions));
    next_a += of_a;
    next_b += of_b;
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void merge_range(const CompactArgs<Ordering>& args, int64_t begin,
                                          int64_t end) {
  args.dtype == DType::kUInt64 ? merge_places<uint64_t>(args, begin, end)
                               : merge_places<uint32_t>(args, begin, end);
}

// The CPU is asked to merge only one pair of runs at a time, and to keep all of it.
void merge_one_pair(const CompactArgs<Ordering>& args) {
  const int64_t length = args.operation.length;
  parallel_for(length, length, [&](int64_t begin, int64_t end) { merge_range(args, begin, end); });
}

template <typename Word>
void search_needle_range(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  constexpr int kAtOnce = 16;
  for (; begin + kAtOnce <= end; begin += kAtOnce) search_needles<Word, kAtOnce>(args, begin);
  for (; begin < end; ++begin) search_needles<Word, 1>(args, begin);
}

// Returns the arguments for a line that consists of the elements from `begin` up to `end`.
CompactArgs<Ordering> stretch_of(CompactArgs<Ordering> args, int64_t begin, int64_t end) {
  const auto skip = [&](int array, int64_t bytes) {
    if (args.data[array] != nullptr) args.data[array] = args.array<char>(array) + begin * bytes;
  };
  for (const int array : {Ordering::kOut, Ordering::kIn}) skip(array, item_size(args.dtype));
  for (const int array : {Ordering::kOutPositions, Ordering::kInPositions}) skip(array, 8);
  args.item_count = args.operation.length = args.operation.kept = end - begin;
  return args;
}

// Each thread sorts a part of the one line, and all of them then merge the parts. The number of
// `parts` is a power of two.
void sort_line_in_parts(const CompactArgs<Ordering>& line, int64_t parts) {
  const int64_t length = line.operation.length;
  const auto cut = [=](int64_t part) { return length * part / parts; };
  const bool has_positions = line.data[Ordering::kOutPositions] != nullptr;
  const Tensor words = Tensor::empty({length}, line.dtype);
  const Tensor positions = Tensor::empty({has_positions ? length : 0}, DType::kInt64);
  void* spare_words = address_of(words);
  void* spare_positions = address_of(positions);
  CompactArgs<Ordering> step = line;
  const auto switch_outputs = [&] {
    std::swap(step.data[Ordering::kOut], spare_words);
    std::swap(step.data[Ordering::kOutPositions], spare_positions);
  };
  // The steps write to the two buffers in turn, and the last one has to write to the result.
  if (std::countr_zero(static_cast<uint64_t>(parts)) % 2 == 1) switch_outputs();
  parallel_for(parts, length, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      CompactArgs<Ordering> own = stretch_of(step, cut(part), cut(part + 1));
      own.operation.first_position += cut(part);
      sort_line_range(own, 0, 1);
    }
  });
  for (int64_t width = 1; width < parts; width *= 2) {
    step.data[Ordering::kIn] = step.data[Ordering::kOut];
    step.data[Ordering::kInPositions] = step.data[Ordering::kOutPositions];
    switch_outputs();
    for (int64_t part = 0; part < parts; part += 2 * width) {
      CompactArgs<Ordering> pair = stretch_of(step, cut(part), cut(part + 2 * width));
      pair.operation.run_length = cut(part + width) - cut(part);
      merge_one_pair(pair);
    }
  }
}

void sort_all_lines(const CompactArgs<Ordering>& args) {
  constexpr int64_t kLeastPartLength = 1 << 15;
  const int64_t length = args.operation.length;
  const int64_t lines = args.item_count / length;
  const auto parts = static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::min<int64_t>(kernel_threads(), length / kLeastPartLength)));
  if (parts <= lines || args.operation.kept != length) {
    return parallel_for(lines, args.item_count,
                        [&](int64_t begin, int64_t end) { sort_line_range(args, begin, end); });
  }
  for (int64_t line = 0; line < lines; ++line)
    sort_line_in_parts(stretch_of(args, line * length, (line + 1) * length), parts);
}

}  // namespace

void order_lines(const CompactArgs<Ordering>& args) {
  if (args.operation.pass == Ordering::Pass::kSort) return sort_all_lines(args);
  if (args.operation.pass == Ordering::Pass::kMerge) return merge_one_pair(args);
  parallel_for(args.item_count, args.item_count, [&](int64_t begin, int64_t end) {
    args.dtype == DType::kUInt64 ? search_needle_range<uint64_t>(args, begin, end)
                                 : search_needle_range<uint32_t>(args, begin, end);
  });
}

}  // namespace shardtensor::internal::cpu
