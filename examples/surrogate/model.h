#pragma once

#include "shardtensor/nn/module.h"

namespace examples {

/// A U-Net of three levels, which maps [batch, 1, rows, columns] to the same shape. The rows and
/// columns are multiples of 4. So is `width`, the number of channels at the top level.
class UNet : public shardtensor::nn::Module {
 public:
  UNet(const shardtensor::DeviceMesh& mesh, int64_t width, shardtensor::DType dtype);

 protected:
  shardtensor::ShardTensor forward(const shardtensor::ShardTensor& x) override;

 private:
  // Each list is in the order in which `forward` uses it.
  std::vector<Module*> down_;
  std::vector<Module*> widen_;
  std::vector<Module*> up_;
  Module* head_;
};

}  // namespace examples
