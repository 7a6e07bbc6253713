#pragma once

#include "shardtensor/nn/module.h"

namespace examples {

struct FitsOptions {
  int64_t look_back;
  int64_t horizon;
  /// The model keeps this many frequencies, at most look_back / 2 + 1.
  int64_t cut_off;
  /// If this is true, each window is standardised on the way in, and scaled back on the way out.
  bool normalizes = true;
  shardtensor::DType dtype = shardtensor::DType::kFloat32;
};

/// Returns the authors' choice for hourly rows: six harmonics of a day, and ten more frequencies.
int64_t default_cut_off(int64_t look_back);

/// FITS (Xu, Zeng and Xu, ICLR 2024) is one complex layer from a window's lowest frequencies to
/// those of a longer window. It maps [..., look_back] to [..., horizon]. With a horizon of 0, it
/// reconstructs the window itself.
class Fits : public shardtensor::nn::Module {
 public:
  Fits(const shardtensor::DeviceMesh& mesh, const FitsOptions& options);

 protected:
  shardtensor::ShardTensor forward(const shardtensor::ShardTensor& x) override;

 private:
  FitsOptions options_;
  shardtensor::ShardTensor weight_;
  shardtensor::ShardTensor bias_;
};

}  // namespace examples
