#pragma once

#include "examples/series/training.h"

namespace examples {

/// A batch of windows with some values hidden. Each tensor is [batch, time, channels].
struct MaskedBatch {
  /// The input is zero wherever the model may not look.
  shardtensor::ShardTensor input;
  shardtensor::ShardTensor is_visible;
  /// This marks the values that are known, but kept from the model.
  shardtensor::ShardTensor is_hidden;
  shardtensor::ShardTensor truth;
};

/// A module whose positional arguments are an input and its `is_visible`. In eval mode it returns
/// an estimate of every value.
class Imputer : public shardtensor::nn::Module {
 public:
  /// Returns the loss of what the module returns in training mode. By default that output is an
  /// estimate too, and the loss is its mean absolute error over the visible values plus that over
  /// the hidden ones.
  virtual shardtensor::ShardTensor loss(const shardtensor::ShardTensor& output,
                                        const MaskedBatch& batch) const;

 protected:
  /// Returns the input beside its mask, as [batch, time, 2 * channels].
  static shardtensor::ShardTensor with_mask(const shardtensor::nn::Arguments& arguments);
};

/// Returns the name of the source file that defines --hide.
const char* imputation_flags_file();

/// Trains the imputer, fills the gaps of the whole series, and prints the error on values that were
/// hidden in the test rows.
void impute(const TrainingContext& context, Imputer& imputer, int64_t window);

}  // namespace examples
