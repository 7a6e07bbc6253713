#pragma once

#include <functional>
#include <span>

#include "examples/series/plot.h"
#include "examples/series/series.h"
#include "shardtensor/nn/data_parallel.h"

namespace examples {

/// Holds what every model is built from.
struct TrainingContext {
  /// The mesh has all ranks along one axis.
  shardtensor::DeviceMesh mesh;
  shardtensor::DType dtype;
  Series series;
};

/// Calls `run_program` with the flags that the three models share.
int run_series_program(int argc, char** argv, const char* usage,
                       const std::function<void(const TrainingContext&)>& body,
                       const char* caller_file = __builtin_FILE());

/// Returns `value` if it is positive, and otherwise throws an error that names `flag`.
int64_t positive(const char* flag, int64_t value);

struct Training {
  // These three are the defaults of --epochs, --batch and --rate.
  int64_t epochs;
  int64_t batch;
  double rate;
  /// These are the first rows of the training windows.
  std::vector<int64_t> starts;
  std::function<shardtensor::ShardTensor(std::span<const int64_t> starts)> loss;
  /// This returns the validation score, for which lower is better. It is called in eval mode,
  /// without gradients.
  std::function<double()> validate;
};

/// Runs Adam over shuffled whole batches. It leaves the model in eval mode with the weights of its
/// best epoch, and writes those for --weights.
void train(const TrainingContext& context, shardtensor::nn::DataParallel& model,
           const Training& training);

/// Calls `fn` on runs of `starts` that are short enough to evaluate at once.
void in_batches(std::span<const int64_t> starts,
                const std::function<void(std::span<const int64_t>)>& fn);

/// On rank 0, writes `result`, which is [channels, rows], for --output, and plots the first
/// channels for --plot. Collective.
void save_results(const TrainingContext& context, const shardtensor::Tensor& result,
                  int64_t first_plotted_row,
                  const std::function<std::vector<Curve>(int64_t channel)>& curves_of);

}  // namespace examples
