#pragma once

#include "examples/series/training.h"

namespace examples {

/// Trains a module that maps [batch, channels, look_back] to [batch, channels, horizon], forecasts
/// beyond the last row, and prints the errors over all test windows.
void forecast(const TrainingContext& context, shardtensor::nn::Module& forecaster,
              int64_t look_back, int64_t horizon);

}  // namespace examples
