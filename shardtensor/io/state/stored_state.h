#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Lists the tensors that one stored tensor consists of. They have one dtype, and are joined along
/// `dim`.
struct StoredParts {
  /// Returns the shape of the stored tensor.
  Shape shape() const;

  std::vector<ShardTensor> parts;
  int dim = 0;
};

/// Maps the name of each stored tensor to its parts.
using StoredState = std::map<std::string, StoredParts>;

/// Stores each tensor by itself, under its own name.
StoredState under_own_names(const nn::StateDict& state);

/// Returns the shape of the tensor that a file has under a name.
using ShapeInFile = absl::FunctionRef<Shape(const std::string& name)>;

/// Works as `under_own_names` does, but for the parts of a `nn::FusedLinear`, such as "a.0.weight"
/// and "a.1.weight". If the file has only an "a.weight" of their joined shape, they make up that.
StoredState under_names_in_file(const nn::StateDict& state,
                                const std::set<std::string>& names_in_file, ShapeInFile shape_of);

/// Returns a module's state as PyTorch's modules would store it. The two differ only for
/// `nn::FusedLinear` and `nn::MultiheadAttention`. Those keep their own names if these are among
/// `names_in_file`, or if PyTorch has no layer of their shape.
StoredState under_pytorch_names(const nn::Module& module,
                                const std::set<std::string>& names_in_file = {});

/// Returns the world of the tensors. It throws in the name of `operation` if there are none, or if
/// one is undefined.
World world_of_state(const char* operation, const nn::StateDict& state);

}  // namespace shardtensor::internal
