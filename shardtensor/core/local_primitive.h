#pragma once

#include <span>
#include <vector>

#include "shardtensor/core/primitive.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// Holds this rank's shards of the inputs of a `LocalPrimitive`. They have the extent 1 where they
/// broadcast, and may be empty or strided.
class Parts {
 public:
  explicit Parts(std::span<const Tensor* const> parts) : parts_(parts) {}

  const Tensor& operator[](size_t index) const { return *parts_[index]; }
  size_t size() const { return parts_.size(); }

 private:
  std::span<const Tensor* const> parts_;
};

/// Describes the result that a `LocalPrimitive` computes a shard of.
struct LocalResult {
  /// Returns a tensor for this rank's part, with its elements unset.
  Tensor allocate() const;

  const ShardSpec& spec;
  DType dtype;
  /// This is the shape of this rank's part.
  const Shape& shape;
};

/// A `LocalPrimitive` has one result, which each rank computes from its own shards of the inputs
/// once they have the right layouts. A subclass gives a sharding rule and a kernel, and never
/// mentions a mesh.
class LocalPrimitive : public Primitive {
 public:
  /// Chooses the layouts, moves the inputs that are elsewhere, and runs the kernel.
  Tensors evaluate(Inputs inputs) const final;

 protected:
  using Primitive::Primitive;

  virtual ShardingRule sharding_rule(Inputs inputs) const = 0;
  virtual DType result_dtype(Inputs inputs) const { return inputs[0].dtype(); }
  /// Returns this rank's part of the result. It is not called outside the mesh.
  virtual Tensor run_local(Parts parts, const LocalResult& result) const = 0;

  /// Returns the specs of the inputs and, last, of the result. By default they follow from the
  /// rule.
  virtual std::vector<ShardSpec> choose_specs(Inputs inputs) const;
  /// Returns a hash of all that `choose_specs` depends on, apart from the layouts of the inputs.
  virtual uint64_t choice_key(Inputs inputs) const { return hash_rule(sharding_rule(inputs)); }
};

}  // namespace shardtensor::internal
