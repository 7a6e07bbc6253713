#include <algorithm>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/neighborhood_item.h"
#include "shardtensor/kernels/portable/resample_item.h"
#include "shardtensor/kernels/portable/update_item.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int kWidth = 16;

// `args` is a copy, so that the compiler knows that no store changes it. A row is one result of all
// the lines that have the same outer index.
template <typename T, Resampling::Mode kMode>
void resample_rows(const CompactArgs<Resampling> args, int64_t begin, int64_t end) {
  const int64_t results = args.operation.results;
  const int64_t width = args.operation.inner;
  for (int64_t row = begin; row < end;) {
    const int64_t outer = row / results;
    if (width == 1 && row == outer * results && row + kWidth * results <= end) {
      for (int64_t index = 0; index < results; ++index)
        resample_lines<T, kMode, kWidth, /*kIsLast=*/true>(args, outer, index, 0);
      row += kWidth * results;
      continue;
    }
    for (int64_t index = row - outer * results; index < results && row < end; ++index, ++row) {
      int64_t inner = 0;
      for (; inner + kWidth <= width; inner += kWidth)
        resample_lines<T, kMode, kWidth>(args, outer, index, inner);
      for (; inner < width; ++inner) resample_lines<T, kMode, 1>(args, outer, index, inner);
    }
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void resample_range(const CompactArgs<Resampling>& args, int64_t begin,
                                             int64_t end) {
  dispatch_resampling(args, [&](auto zero, auto mode) {
    resample_rows<decltype(zero), decltype(mode)::value>(args, begin, end);
  });
}

// Returns whether a pick takes each result from its own two cells of the last dimension, as most
// pooling does, or a route reverses such a pick. Vectors can then run along the lines.
bool is_of_pairs(const CompactArgs<Resampling>& args) {
  const auto [mode, results, length, inner] = args.operation;
  const bool picks = mode == Resampling::Mode::kPick;
  if (mode == Resampling::Mode::kWeigh || inner != 1 ||
      (picks ? length != 2 * results : results != 2 * length))
    return false;
  const int64_t* starts = args.array<int64_t>(Resampling::kStarts);
  const int64_t* sources = args.array<int64_t>(Resampling::kSources);
  for (int64_t index = 0; index <= results; ++index) {
    if (starts[index] != (picks ? 2 * index : index)) return false;
  }
  for (int64_t tap = 0; tap < starts[results]; ++tap) {
    if (sources[tap] != (picks ? tap : tap / 2)) return false;
  }
  return true;
}

template <typename T, Resampling::Mode kMode>
void resample_pairs(const CompactArgs<Resampling>& args, int64_t line) {
  const int64_t pairs = std::min(args.operation.results, args.operation.length);
  const T* in = args.array<T>(Resampling::kIn) + line * args.operation.length;
  T* out = args.array<T>(Resampling::kOut) + line * args.operation.results;
  auto* choices = args.array<int64_t>(Resampling::kChoices);
  if constexpr (kMode == Resampling::Mode::kRoute) {
#pragma omp simd
    for (int64_t i = 0; i < pairs; ++i) {
      const T value = T() + in[i];
      const int64_t chosen = choices[line * pairs + i];
      out[2 * i] = chosen == 2 * i ? value : T();
      out[2 * i + 1] = chosen == 2 * i + 1 ? value : T();
    }
  } else if constexpr (kMode == Resampling::Mode::kPick) {
#pragma omp simd
    for (int64_t i = 0; i < pairs; ++i) {
      const T first = in[2 * i];
      const T second = in[2 * i + 1];
      out[i] = displaces(second, first) ? second : first;
    }
    if (choices == nullptr) return;
#pragma omp simd
    for (int64_t i = 0; i < pairs; ++i)
      choices[line * pairs + i] = 2 * i + int64_t{displaces(in[2 * i + 1], in[2 * i])};
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void resample_pairs_in(const CompactArgs<Resampling>& args, int64_t begin,
                                                int64_t end) {
  dispatch_resampling(args, [&](auto zero, auto mode) {
    for (int64_t line = begin; line < end; ++line)
      resample_pairs<decltype(zero), decltype(mode)::value>(args, line);
  });
}

SHARDTENSOR_ALSO_IN_AVX2 void attend_in_range(const CompactArgs<Neighborhoods>& args, int64_t begin,
                                              int64_t end) {
  for (int64_t item = begin; item < end; ++item) neighborhood_item(args, item);
}

SHARDTENSOR_ALSO_IN_AVX2 void update_range(const CompactArgs<Update>& args, int64_t begin,
                                           int64_t end) {
  update_items(args, begin, end);
}

}  // namespace

void update(const CompactArgs<Update>& args) {
  parallel_for(args.item_count, args.item_count,
               [&](int64_t begin, int64_t end) { update_range(args, begin, end); });
}

void resample(const CompactArgs<Resampling>& args) {
  if (is_of_pairs(args)) {
    return parallel_for(args.item_count / args.operation.results, args.item_count,
                        [&](int64_t begin, int64_t end) { resample_pairs_in(args, begin, end); });
  }
  parallel_for(args.item_count / args.operation.inner, args.item_count,
               [&](int64_t begin, int64_t end) { resample_range(args, begin, end); });
}

void attend_to_neighbors(const CompactArgs<Neighborhoods>& args) {
  const Neighborhoods& all = args.operation;
  const int64_t neighbors = all.lines[0].kernel * all.lines[1].kernel * all.lines[2].kernel;
  parallel_for(args.item_count, args.item_count * neighbors * all.width,
               [&](int64_t begin, int64_t end) { attend_in_range(args, begin, end); });
}

}  // namespace shardtensor::internal::cpu
// TEMPORARY
