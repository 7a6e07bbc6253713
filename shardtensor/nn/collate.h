#pragma once

// Batches from samples of unequal size, such as graphs. Nothing here communicates.

#include <optional>
#include <string>
#include <vector>

#include "shardtensor/nn/value.h"

namespace shardtensor::nn {

/// Its tensors are `Tensor`s.
struct Sample {
  Arguments inputs = {};
  Value targets = {};
  /// Its work. By default its *rows*: the first extent of its first positional tensor, or else of
  /// its named ones.
  std::optional<int64_t> size = {};
};

/// The work of one replica, as `Tensor`s with shapes of their own.
struct Batch {
  Arguments inputs = {};
  Value targets = {};
};

/// How many samples each batch gets, in order, so that the heaviest is as light as can be. None is
/// empty, and there is one for each device or, if they are fewer, for each sample.
std::vector<int64_t> balanced_counts(const std::vector<int64_t>& sizes, int64_t devices);

struct CollateOptions {
  /// Named inputs that hold row numbers, such as a graph's edges. They are renumbered for the
  /// batch.
  std::vector<std::string> row_numbers = {};
  /// Unless empty, a named input to add, with each row's sample within the batch, as int64.
  std::string sample_of_row = {};
  /// Unless empty, the named input whose rows are the sample's.
  std::string rows_from = {};
};

/// Cuts by `balanced_counts`, and merges each batch's samples, which have one structure. Tensors
/// are joined along dimension 0, and numbers, or tensors of no dimensions, make a vector. Texts
/// make a list. Of a value that is `unsplit()`, the first sample's serves.
std::vector<Batch> collate_balanced(const std::vector<Sample>& samples, int64_t devices,
                                    const CollateOptions& options = {});

}  // namespace shardtensor::nn
