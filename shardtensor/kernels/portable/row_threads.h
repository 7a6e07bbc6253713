#pragma once

// This is what one thread does in the kernels for softmax and normalisation. A team goes
// through its row several times, and finds it in the cache after the first.

#include <cmath>

#include "shardtensor/base/gpu/task_threads.h"
#include "shardtensor/kernels/portable/compact_args.h"
#include "shardtensor/kernels/portable/row_work.h"

namespace shardtensor::internal::cuda {

/// This struct views the statistics of one segment.
struct SegmentSummary {
  SHARDTENSOR_FN double& operator[](int statistic) const { return first[statistic * step]; }

  double* first;
  int64_t step;
};

/// This class is one lane's view of its team's row or segment, in which it computes with `T`. A
/// team beyond the last row has no columns, but still takes part in the block's reductions.
template <typename Operation, typename T>
class RowLane {
 public:
  SHARDTENSOR_FN RowLane(const CompactArgs<Operation>& args, uint32_t block, uint32_t thread,
                         int64_t inner = 1)
      : args_(args), teams_(args.operation.teams), thread_(thread), step_(inner) {
    const int64_t team = int64_t{block} * teams_.per_block() + teams_.team_of(thread);
    const int64_t row_width = args.operation.width;
    has_row_ = team < args.item_count;
    segment_ = segments().count == 1 ? 0 : static_cast<uint32_t>(team / segments().rows);
    row_ = team - segment_ * segments().rows;
    const int64_t rest = has_row_ && row_width > first_column() ? row_width - first_column() : 0;
    columns_ =
        static_cast<uint32_t>(rest < segments().most_columns ? rest : segments().most_columns);
    first_ = (inner == 1 ? row_ * row_width : row_ / inner * inner * row_width + row_ % inner) +
             first_column() * inner;
  }

  SHARDTENSOR_FN const RowSegments& segments() const { return args_.operation.segments; }
  SHARDTENSOR_FN int64_t row() const { return row_; }
  SHARDTENSOR_FN bool has_row() const { return has_row_; }
  /// The columns of the methods below count from this one.
  SHARDTENSOR_FN int64_t first_column() const { return segment_ * segments().most_columns; }
  SHARDTENSOR_FN uint32_t columns() const { return columns_; }
  SHARDTENSOR_FN bool leads_row() const { return leads_team() && segment_ == 0; }

  SHARDTENSOR_FN T load(int array, int64_t index) const {
    return dispatch_float(args_.operation.dtypes[array], [&](auto zero) {
      return cast_value<T>(args_.template array<decltype(zero)>(array)[index]);
    });
  }

  /// Calls `fn(x, column)` on each of this lane's elements `x` of an array.
  template <typename Fn>
  SHARDTENSOR_FN void for_each(int array, Fn fn) const {
    constexpr uint32_t kLoadsInFlight = 4;
    const uint32_t lanes = teams_.lanes;
    if (columns_ == 0) return;
    dispatch_float(args_.operation.dtypes[array], [&](auto zero) {
      const auto* values = args_.template array<decltype(zero)>(array) + first_;
      for (uint32_t first = teams_.lane_of(thread_); first < columns_;
           first += kLoadsInFlight * lanes) {
        decltype(zero) held[kLoadsInFlight] = {};
        SHARDTENSOR_GPU_UNROLL(kLoadsInFlight)
        for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * lanes < columns_) held[i] = values[(first + i * lanes) * step_];
        }
        SHARDTENSOR_GPU_UNROLL(kLoadsInFlight)
        for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * lanes < columns_) fn(cast_value<T>(held[i]), first + i * lanes);
        }
      }
    });
  }

  SHARDTENSOR_FN T at(int array, uint32_t column) const {
    return load(array, first_ + column * step_);
  }

  /// A half is rounded from float32, as on the CPU.
  SHARDTENSOR_FN void store(uint32_t column, T value) const {
    dispatch_float(args_.operation.dtypes[Operation::kOut], [&](auto zero) {
      using Out = decltype(zero);
      args_.template array<Out>(Operation::kOut)[first_ + column * step_] =
          cast_value<Out>(static_cast<std::conditional_t<kIsHalf<Out>, float, Out>>(value));
    });
  }

  /// Combines `term(x, column)` over the whole row, starting from `total`.
  template <ReduceOp kOp, typename Total, typename Term>
  SHARDTENSOR_FN Total reduce(int array, Total total, Term term) const {
    const auto combine = [](Total a, Total b) { return combined<kOp>(a, b); };
    for_each(array, [&](T x, uint32_t column) { total = combine(total, term(x, column)); });
    return teams_.reduce(total, thread_, combine);
  }

  template <typename Term>
  SHARDTENSOR_FN double sum(int array, Term term) const {
    return reduce<ReduceOp::kSum>(array, 0.0, term);
  }

  SHARDTENSOR_FN void set_statistic(int statistic, double value) const {
    if (leads_team()) summary_at(segment_)[statistic] = value;
  }

  /// Combines `term(summary)` over the summaries of the row. The order is the same in every team
  /// and on every rank, and so are the bits.
  template <ReduceOp kOp, typename Term>
  SHARDTENSOR_FN double reduce_summaries(double total, Term term) const {
    const auto combine = [](double a, double b) { return combined<kOp>(a, b); };
    // Each lane reads a few summaries faster than the team can share them.
    constexpr int64_t kFewSummaries = 16;
    const bool shares = segments().summary_count > kFewSummaries;
    const auto end = static_cast<uint32_t>(has_row_ ? segments().summary_count : 0);
    for (uint32_t index = shares ? teams_.lane_of(thread_) : 0; index < end;
         index += shares ? teams_.lanes : 1) {
      total = combine(total, term(summary_at(index)));
    }
    return shares ? teams_.reduce(total, thread_, combine) : total;
  }

 private:
  SHARDTENSOR_FN bool leads_team() const { return has_row_ && teams_.lane_of(thread_) == 0; }
  SHARDTENSOR_FN SegmentSummary summary_at(int64_t segment) const {
    const RowSegments& all = segments();
    return {all.summaries + segment * all.summary_size * all.rows + row_, all.rows};
  }

  const CompactArgs<Operation>& args_;
  Teams teams_;
  uint32_t thread_;
  int64_t step_;
  bool has_row_;
  uint32_t segment_;
  int64_t row_;
  uint32_t columns_;
  int64_t first_;
};

/// A softmax subtracts this from the values whose maximum is `most`.
template <typename T>
SHARDTENSOR_FN T softmax_shift(T most) {
  return std::isfinite(most) ? most : 0;
}

template <typename T>
SHARDTENSOR_FN void softmax_of_row(const RowLane<SoftmaxRows, T>& lane, bool is_log) {
  constexpr int kIn = SoftmaxRows::kIn;
  T shift = 0;
  double total = 0;
  if (lane.segments().step == RowSegments::Step::kFinish) {
    shift = softmax_shift(static_cast<T>(lane.template reduce_summaries<ReduceOp::kMax>(
        -HUGE_VAL, [](SegmentSummary summary) { return summary[SoftmaxRows::kLargest]; })));
    total = lane.template reduce_summaries<ReduceOp::kSum>(0, [&](SegmentSummary summary) {
      const double sum = summary[SoftmaxRows::kTotal];
      return sum == 0 ? 0 : sum * std::exp(softmax_shift(summary[SoftmaxRows::kLargest]) - shift);
    });
  } else {
    const T most =
        lane.template reduce<ReduceOp::kMax>(kIn, T(-HUGE_VALF), [](T x, uint32_t) { return x; });
    shift = softmax_shift(most);
    total = lane.sum(kIn, [&](T x, uint32_t) { return std::exp(x - shift); });
    if (lane.segments().step == RowSegments::Step::kSummarize) {
      lane.set_statistic(SoftmaxRows::kLargest, most);
      return lane.set_statistic(SoftmaxRows::kTotal, total);
    }
  }
  const auto of_row = static_cast<T>(is_log ? std::log(total) : total);
  lane.for_each(kIn, [&](T x, uint32_t column) {
    lane.store(column, is_log ? x - shift - of_row : std::exp(x - shift) / of_row);
  });
}

template <typename T>
SHARDTENSOR_FN void softmax_gradient_of_row(const RowLane<SoftmaxRows, T>& lane, bool is_log) {
  const auto total = static_cast<T>(lane.sum(SoftmaxRows::kGradient, [&](T g, uint32_t column) {
    return is_log ? g : g * lane.at(SoftmaxRows::kIn, column);
  }));
  lane.for_each(SoftmaxRows::kGradient, [&](T g, uint32_t column) {
    const T y = lane.at(SoftmaxRows::kIn, column);
    lane.store(column, is_log ? g - std::exp(y) * total : g * y - y * total);
  });
}

SHARDTENSOR_FN inline void run_team_thread(const CompactArgs<SoftmaxRows>& args, uint32_t block,
                                           uint32_t thread) {
  const auto run = [&](auto zero) {
    const RowLane<SoftmaxRows, decltype(zero)> lane(args, block, thread, args.operation.inner);
    args.data[SoftmaxRows::kGradient] == nullptr
        ? softmax_of_row(lane, args.operation.is_log)
        : softmax_gradient_of_row(lane, args.operation.is_log);
  };
  args.dtype == DType::kFloat64 ? run(0.0) : run(0.0F);
}

using NormLane = RowLane<NormRows, double>;

/// These are the moments of some values times `factor`. It is 1 unless they are so huge that their
/// squares could overflow.
struct ScaledMoments {
  SHARDTENSOR_FN static double factor_for(double largest) {
    return largest > 0x1p490 ? 0x1p-600 : 1;
  }

  double factor;
  double mean;
  double variance;
};

SHARDTENSOR_FN inline ScaledMoments moments_of_columns(const NormLane& lane, DType dtype) {
  constexpr int kValues = NormRows::kValues;
  const double largest = dtype == DType::kFloat64
                             ? lane.reduce<ReduceOp::kMax>(
                                   kValues, 0.0, [](double x, uint32_t) { return std::abs(x); })
                             : 0;
  const double factor = ScaledMoments::factor_for(largest);
  const double mean =
      lane.sum(kValues, [&](double x, uint32_t) { return x * factor; }) / lane.columns();
  const double squares = lane.sum(
      kValues, [&](double x, uint32_t) { return (x * factor - mean) * (x * factor - mean); });
  return {factor, mean, squares / lane.columns()};
}

SHARDTENSOR_FN inline ScaledMoments moments_of_summaries(const NormLane& lane) {
  constexpr int kColumns = NormRows::kColumns;
  constexpr int kAverage = NormRows::kAverage;
  constexpr int kSpread = NormRows::kSpread;
  const auto sum = [&](auto term) { return lane.reduce_summaries<ReduceOp::kSum>(0, term); };
  const double factor = ScaledMoments::factor_for(lane.reduce_summaries<ReduceOp::kMax>(
      0, [](SegmentSummary summary) { return std::abs(summary[kAverage]) + summary[kSpread]; }));
  const double count = sum([](SegmentSummary summary) { return summary[kColumns]; });
  const double total =
      sum([&](SegmentSummary summary) { return summary[kColumns] * (summary[kAverage] * factor); });
  const double mean = total / count;
  const double squares = sum([&](SegmentSummary summary) {
    const double offset = summary[kAverage] * factor - mean;
    const double spread = summary[kSpread] * factor;
    return summary[kColumns] * (offset * offset + spread * spread);
  });
  return {factor, mean, squares / count};
}

SHARDTENSOR_FN inline void normalize_row(const CompactArgs<NormRows>& args, const NormLane& lane) {
  const NormRows& norm = args.operation;
  const ScaledMoments moments = norm.segments.step == RowSegments::Step::kFinish
                                    ? moments_of_summaries(lane)
                                    : moments_of_columns(lane, norm.dtypes[NormRows::kValues]);
  const double factor = moments.factor;
  const double deviation = std::sqrt(moments.variance) / factor;
  if (norm.segments.step == RowSegments::Step::kSummarize) {
    const bool is_empty = lane.columns() == 0;
    lane.set_statistic(NormRows::kColumns, lane.columns());
    lane.set_statistic(NormRows::kAverage, is_empty ? 0 : moments.mean / factor);
    return lane.set_statistic(NormRows::kSpread, is_empty ? 0 : deviation);
  }
  const double scale = 1 / (factor != 1 ? std::hypot(deviation, std::sqrt(norm.eps))
                                        : std::sqrt(moments.variance + norm.eps));
  const int64_t first_moment = lane.row() * norm.channels_per_row;
  const int64_t first_channel = norm.channels != 0 ? first_moment % norm.channels : 0;
  const int64_t channel_width = norm.width / norm.channels_per_row;
  const double* weight = args.array<double>(NormRows::kWeight);
  const double* bias = args.array<double>(NormRows::kBias);
  const double slope = scale / factor;
  lane.for_each(NormRows::kValues, [&](double x, uint32_t column) {
    int64_t index = lane.first_column() + column;
    if (norm.channels != 0) index = first_channel + index / channel_width;
    lane.store(column, (x * factor - moments.mean) * slope * weight[index] + bias[index]);
  });
  if (!lane.leads_row()) return;
  for (int64_t index = first_moment; index < first_moment + norm.channels_per_row; ++index) {
    args.array<double>(NormRows::kMean)[index] = moments.mean / factor;
    args.array<double>(NormRows::kVariance)[index] = moments.variance / factor / factor;
    args.array<double>(NormRows::kRowScale)[index] = scale;
  }
}

/// With z the standardized values and v the weighted gradient, the gradient of a row is
/// scale (v - mean(v) - z mean(v z)).
SHARDTENSOR_FN inline void norm_gradient_of_row(const CompactArgs<NormRows>& args,
                                                const NormLane& lane) {
  constexpr int kGradient = NormRows::kGradient;
  const auto count = static_cast<double>(args.operation.width);
  const int64_t row = lane.has_row() ? lane.row() : 0;
  const double mean = args.array<double>(NormRows::kMean)[row];
  const double scale = args.array<double>(NormRows::kRowScale)[row];
  const double* weight = args.array<double>(NormRows::kWeight);
  const auto z = [&](uint32_t column) {
    return (lane.at(NormRows::kValues, column) - mean) * scale;
  };
  const double offset =
      lane.sum(kGradient, [&](double g, uint32_t column) { return g * weight[column]; }) / count;
  const double slope = lane.sum(kGradient, [&](double g, uint32_t column) {
    return g * weight[column] * z(column);
  }) / count;
  lane.for_each(kGradient, [&](double g, uint32_t column) {
    lane.store(column, scale * (g * weight[column] - offset - z(column) * slope));
  });
}

SHARDTENSOR_FN inline void norm_gradient_of_column(const CompactArgs<NormRows>& args,
                                                   const NormLane& lane) {
  if (!lane.has_row()) return;
  const NormRows& norm = args.operation;
  const int64_t groups = args.item_count / norm.width;
  const int64_t group = lane.row() / norm.width;
  const int64_t column = lane.row() % norm.width;
  double of_weight = 0;
  double of_bias = 0;
  const int64_t end = norm.segments.rows * (group + 1) / groups;
  for (int64_t row = norm.segments.rows * group / groups; row < end; ++row) {
    const double g = lane.load(NormRows::kGradient, row * norm.width + column);
    const double x = lane.load(NormRows::kValues, row * norm.width + column);
    of_weight += g * ((x - args.array<double>(NormRows::kMean)[row]) *
                      args.array<double>(NormRows::kRowScale)[row]);
    of_bias += g;
  }
  double* totals = args.array<double>(NormRows::kOut) + 2 * group * norm.width + column;
  totals[0] = of_weight;
  totals[norm.width] = of_bias;
}

SHARDTENSOR_FN inline void run_team_thread(const CompactArgs<NormRows>& args, uint32_t block,
                                           uint32_t thread) {
  const NormLane lane(args, block, thread);
  if (args.operation.pass == NormRows::Pass::kForward) normalize_row(args, lane);
  if (args.operation.pass == NormRows::Pass::kToValues) norm_gradient_of_row(args, lane);
  if (args.operation.pass == NormRows::Pass::kToParameters) norm_gradient_of_column(args, lane);
}

}  // namespace shardtensor::internal::cuda
