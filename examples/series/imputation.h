#pragma once

#include "examples/series/training.h"

namespace examples {

/// Windows of [batch, time, channels].
struct Masked {
  /// Zero where the model may not look.
  shardtensor::ShardTensor input;
  shardtensor::ShardTensor is_visible;
  /// Values that are known, but kept from the model.
  shardtensor::ShardTensor is_hidden;
  shardtensor::ShardTensor truth;
};

/// A module whose positional arguments are an input and its `is_visible`. In eval mode it returns
/// an estimate of every value.
class Imputer : public shardtensor::nn::Module {
 public:
  /// Of what it returns in training mode. By default that is an estimate too, and this is its mean
  /// absolute error over the visible values plus that over the hidden ones.
  virtual shardtensor::ShardTensor loss(const shardtensor::ShardTensor& output,
                                        const Masked& batch) const;

 protected:
  /// The input beside its mask, as [batch, time, 2 * channels].
  static shardtensor::ShardTensor with_mask(const shardtensor::nn::Arguments& arguments);
};

const char* imputation_flags_file();

/// Trains, fills the gaps of the whole series, and prints the error on values hidden in its test
/// part.
void impute(const Job& job, Imputer& imputer, int64_t window);

}  // namespace examples
