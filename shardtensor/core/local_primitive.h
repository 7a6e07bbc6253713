#pragma once

#include <span>
#include <vector>

#include "shardtensor/core/primitive.h"
#include "shardtensor/core/solved_layouts.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// Holds this rank's shards of the inputs of a `LocalPrimitive`. They have the extent 1 where they
/// broadcast, and may be empty or strided.
class Parts {
 public:
  /// `moved` is empty, or has the new shard of each input that was moved and null for the others.
  Parts(Inputs inputs, std::span<const Tensor* const> moved) : inputs_(inputs), moved_(moved) {}

  const Tensor& operator[](size_t index) const {
    const bool is_moved = !moved_.empty() && moved_[index] != nullptr;
    return is_moved ? *moved_[index] : inputs_[index].shared_state()->local;
  }
  size_t size() const { return inputs_.size(); }

 private:
  Inputs inputs_;
  std::span<const Tensor* const> moved_;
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

 private:
  /// Runs the kernel, given the spec of the result and the shape of this rank's shard of it.
  Tensors run_under(const ShardSpec& spec, const Shape& shape, Inputs inputs, Parts parts) const;
  Tensors move_and_run(std::shared_ptr<const SolvedLayouts> layouts, Inputs inputs) const;
};

}  // namespace shardtensor::internal
