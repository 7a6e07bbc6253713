#pragma once

#include "shardtensor/nn/module.h"

namespace examples {

/// A U-Net from [batch, 1, height, width] to the same, with three levels. The sides are multiples
/// of 4, and so is `width`, the channels of the top level.
class UNet : public shardtensor::nn::Module {
 public:
  UNet(const shardtensor::DeviceMesh& mesh, int64_t width, shardtensor::DType dtype);

 protected:
  shardtensor::ShardTensor forward(const shardtensor::ShardTensor& x) override;

 private:
  // In the order of use.
  std::vector<Module*> down_;
  std::vector<Module*> widen_;
  std::vector<Module*> up_;
  Module* head_;
};

}  // namespace examples
