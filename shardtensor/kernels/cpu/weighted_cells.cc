#include <algorithm>
#include <array>

#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// So many channels share one reading of a point's taps, and so many points' taps stay in cache.
constexpr int64_t kChannelsPerTap = 4;
constexpr int64_t kPointsPerTapBlock = 2048;

// Describes a run of points of one entry of the batch, from some channel on.
template <typename T>
struct TapRun {
  T* values;
  int64_t value_step;  // The two steps are from channel to channel.
  T* table;
  int64_t table_step;
  const int64_t* cells;
  const T* weights;
  int64_t taps;
  int64_t points;
};

// `run` is a copy, so that the compiler knows that no store changes it.
template <typename T, int kChannels, bool kIsAdjoint>
void pass_tap_run(const TapRun<T> run) {
  for (int64_t point = 0; point < run.points; ++point) {
    T values[kChannels];
    for (int channel = 0; channel < kChannels; ++channel)
      values[channel] = kIsAdjoint ? run.values[channel * run.value_step + point] : 0;
    for (int64_t tap = point * run.taps; tap < (point + 1) * run.taps; ++tap) {
      const int64_t cell = run.cells[tap];
      if (cell < 0) continue;
      const T weight = run.weights[tap];
      for (int channel = 0; channel < kChannels; ++channel) {
        T& in_table = run.table[channel * run.table_step + cell];
        kIsAdjoint ? in_table += weight * values[channel] : values[channel] += weight * in_table;
      }
    }
    for (int channel = 0; channel < kChannels && !kIsAdjoint; ++channel)
      run.values[channel * run.value_step + point] = values[channel];
  }
}

template <typename T, bool kIsAdjoint>
void pass_all_taps(const Tensor& values, const Tensor& table, const Tensor& cells,
                   const Tensor& weights) {
  const int64_t channels = values.shape()[1];
  const int64_t points = values.shape()[2];
  const int64_t taps = cells.shape()[1];
  const int64_t table_step = table.strides()[0];
  const TapRun<T> whole = {values.elements<T>(),
                           points,
                           table.elements<T>(),
                           table_step,
                           cells.elements<int64_t>(),
                           weights.elements<T>(),
                           taps,
                           points};
  // Two points may add to the same cell, so the adjoint does not share them among threads.
  const int64_t block = kIsAdjoint ? points : kPointsPerTapBlock;
  const int64_t blocks = ceil_div(points, block);
  const int64_t groups = ceil_div(channels, kChannelsPerTap);
  constexpr std::array kLoops = {&pass_tap_run<T, 1, kIsAdjoint>, &pass_tap_run<T, 2, kIsAdjoint>,
                                 &pass_tap_run<T, 3, kIsAdjoint>, &pass_tap_run<T, 4, kIsAdjoint>};
  static_assert(kLoops.size() == kChannelsPerTap);
  parallel_for(values.shape()[0] * blocks * groups, values.numel() * taps,
               [&](int64_t begin, int64_t end) {
                 for (int64_t item = begin; item < end; ++item) {
                   const int64_t channel = item % groups * kChannelsPerTap;
                   const int64_t point = item / groups % blocks * block;
                   const int64_t entry = item / groups / blocks;
                   TapRun<T> run = whole;
                   run.values += (entry * channels + channel) * points + point;
                   run.table += channel * table_step;
                   run.cells += (entry * points + point) * taps;
                   run.weights += (entry * points + point) * taps;
                   run.points = std::min(block, points - point);
                   kLoops[std::min(kChannelsPerTap, channels - channel) - 1](run);
                 }
               });
}

}  // namespace

void weigh_cells(const Tensor& values, const Tensor& table, const Tensor& cells,
                 const Tensor& weights, bool is_adjoint) {
  const auto run_as = [&]<typename T>(T) {
    (is_adjoint ? pass_all_taps<T, true> : pass_all_taps<T, false>)(values, table, cells, weights);
  };
  values.dtype() == DType::kFloat32 ? run_as(0.0F) : run_as(0.0);
}

}  // namespace shardtensor::internal::cpu
