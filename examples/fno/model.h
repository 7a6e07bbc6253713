#pragma once

#include <vector>

#include "shardtensor/nn/module.h"

namespace examples {

struct FnoSizes {
  /// This is the number of channels between the layers.
  int64_t width;
  /// A layer mixes the channels of this many frequencies of each sign, along each dimension.
  int64_t modes;
  int64_t layers;
};

/// A Fourier neural operator (Li et al., ICLR 2021), which maps periodic fields of the shape
/// [batch, 1, rows, columns] to others. The rows and columns are at least twice the modes.
class FourierNeuralOperator : public shardtensor::nn::Module {
 public:
  FourierNeuralOperator(const shardtensor::DeviceMesh& mesh, const FnoSizes& sizes,
                        shardtensor::DType dtype);

 protected:
  shardtensor::ShardTensor forward(const shardtensor::ShardTensor& x) override;

 private:
  Module* lift_;
  std::vector<Module*> layers_;
  Module* project_;
};

}  // namespace examples
