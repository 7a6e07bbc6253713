#pragma once

#include <vector>

#include "examples/series/imputation.h"

namespace examples {

struct FilmOptions {
  int64_t window;
  /// The model has a branch for each pair of an order and a scale.
  std::vector<int64_t> orders;
  std::vector<int64_t> scales;
};

/// This imputer puts FiLM (Zhou et al., NeurIPS 2022) between two linear layers. Each branch keeps
/// a window in a memory of Legendre polynomials, and filters that memory's lowest frequencies with
/// complex weights.
class FilmImputer : public Imputer {
 public:
  FilmImputer(const TrainingContext& context, const FilmOptions& options);

 protected:
  shardtensor::nn::Value call(const shardtensor::nn::Arguments& arguments) override;

 private:
  class Branch;

  Module* embedding_;
  shardtensor::ShardTensor gain_;
  shardtensor::ShardTensor shift_;
  std::vector<const Branch*> branches_;
  shardtensor::ShardTensor merge_weight_;
  shardtensor::ShardTensor merge_bias_;
  Module* projection_;
};

}  // namespace examples
