#pragma once

#include <vector>

#include "shardtensor/kernels/portable/compact_args.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// This struct lists, for each result along a dimension, the indices of the input that it is made
/// of.
struct Taps {
  void add(int64_t source, double weight) {
    sources.push_back(source);
    weights.push_back(weight);
  }
  void end_result() { starts.push_back(std::ssize(sources)); }

  /// Returns taps that list, for each of the input's `length` indices, the results that it goes
  /// into.
  Taps transposed(int64_t length) const;

  std::vector<int64_t> starts = {0};
  std::vector<int64_t> sources;
  std::vector<double> weights;
};

/// A resampler applies taps along one dimension of float32, float64 or int64 tensors.
class Resampler {
 public:
  Resampler(const Taps& taps, int dim, DType dtype, Device device);

  /// Sets `out` to the weighted sums of the taps.
  void weigh(const Tensor& out, const Tensor& in) const;
  /// Sets `out` to the largest taps. If the compact int64 tensor `choices` is given, it gets their
  /// indices. The first tap wins a tie, and the last NaN wins over all.
  void pick(const Tensor& out, const Tensor& in, const Tensor& choices = {}) const;
  /// Computes the adjoint of `pick`, if this resampler has the transposed taps.
  void route(const Tensor& out, const Tensor& in, const Tensor& choices) const;

 private:
  void run(Resampling::Mode mode, const Tensor& out, const Tensor& in, const Tensor& choices) const;

  int dim_;
  Tensor starts_;
  Tensor sources_;
  Tensor weights_;
};

}  // namespace shardtensor::internal
