#pragma once

// These functions make batches from samples of unequal size, such as graphs. None of them
// communicates.

#include <optional>
#include <string>
#include <vector>

#include "shardtensor/nn/value.h"

namespace shardtensor::nn {

/// The tensors of a sample are `Tensor`s, not `ShardTensor`s.
struct Sample {
  Arguments inputs = {};
  Value targets = {};
  /// The size measures the sample's work. By default it is the sample's number of *rows*: the first
  /// extent of its first positional tensor, or else of its named ones.
  std::optional<int64_t> size = {};
};

/// A batch is the work of one replica, as `Tensor`s with shapes of their own.
struct Batch {
  Arguments inputs = {};
  Value targets = {};
};

/// Returns how many consecutive samples each batch gets, so that the largest total size is as small
/// as possible. No batch is empty. There is one for each device, or for each sample if there are
/// fewer samples.
std::vector<int64_t> balanced_counts(const std::vector<int64_t>& sizes, int64_t devices);

struct CollateOptions {
  /// These named inputs hold row numbers, such as a graph's edges. They are renumbered for the
  /// batch.
  std::vector<std::string> row_numbers = {};
  /// Unless this is empty, an int64 input of this name is added. It gives each row's sample within
  /// the batch.
  std::string sample_of_row = {};
  /// Unless this is empty, it names the input that a sample's rows are counted in.
  std::string rows_from = {};
};

/// Divides the samples by `balanced_counts`, and merges each batch's samples, which must have the
/// same structure. Tensors are joined along dimension 0, and numbers, or tensors of no dimensions,
/// make a vector. Texts make a list. A value that is `unsplit()` is taken from the batch's first
/// sample.
std::vector<Batch> collate_balanced(const std::vector<Sample>& samples, int64_t devices,
                                    const CollateOptions& options = {});

}  // namespace shardtensor::nn
