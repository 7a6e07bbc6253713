#pragma once

// An expression graph holds deferred operators in global terms. An expression is a whole tensor
// with a spec, and never changes, so the graph can be run in any order that respects its edges.

#include <array>
#include <initializer_list>
#include <span>
#include <vector>

#include "shardtensor/kernels/portable/fused_program.h"
#include "shardtensor/mesh/shard_spec.h"
#include "shardtensor/planner/routes/index_map.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// This is the position of an expression in its graph. An expression comes after its operands.
using ExpressionId = int;

/// A graph gives this for what it cannot fuse, and for anything that is made from that.
inline constexpr ExpressionId kRefused = -1;
/// As the base of an overlay, this stands for zeros.
inline constexpr ExpressionId kZeros = -2;

/// Returns whether a number is a float32 or float64 that is finite and not 0. This is all that a
/// plan may assume about a number.
bool is_ordinary(const Scalar& number);

struct Expression {
  enum class Kind : uint8_t {
    /// The expression reads a tensor that is in memory.
    kInput,
    /// The expression has the same number in every element.
    kNumber,
    /// The expression has the int64 `dot(index, steps)` at each index.
    kPositions,
    /// The expression applies an instruction to operands that have its own spec.
    kCompute,
    /// The expression takes the elements of the operand that a map chooses.
    kGather,
    /// The expression takes the first operand where a map has elements, and the second elsewhere.
    kOverlay,
    /// The expression totals the operand over the dimensions in which it has the extent 1.
    kReduce,
    /// The expression writes the operand to a tensor that is in memory. It has no value.
    kStore,
  };

  template <typename Fn>
  void for_each_operand(Fn fn) const {
    for (const ExpressionId operand : operands) {
      if (operand >= 0) fn(operand);
    }
  }

  Kind kind;
  DType dtype;
  int spec;
  std::array<ExpressionId, kMostOperands> operands = {kRefused, kRefused, kRefused};
  /// This is the index of the expression's tensor, number, steps, map or store.
  int detail = 0;
  Opcode opcode = Opcode::kApply;
  Function function = Function::kAdd;
  ReduceOp reduction = ReduceOp::kSum;
  /// This says whether running the expression by itself would take messages.
  bool communicates = false;
  /// These are the name and the lineage of the operator that made the expression.
  const char* name = "";
  uint64_t lineage = 0;
};

class ExpressionGraph {
 public:
  struct Store {
    Tensor target;
    /// This is the input that the target is a part of, and this map reads that part of it.
    ExpressionId input;
    IndexMap part;
    /// This says whether other inputs or stores may share the target's memory.
    bool is_shared = false;
  };

  /// Expressions that are added from now on belong to this operator.
  void begin_operator(const char* name, uint64_t lineage);
  const char* operator_name() const { return name_; }
  /// Returns why the last expression was refused, or null.
  const char* refusal() const { return refusal_; }
  ExpressionId refuse(const char* reason);

  ExpressionId input(const Tensor& shard, const ShardSpec& spec);
  ExpressionId number(const Scalar& value, const ShardSpec& spec);
  ExpressionId positions(const Shape& steps, const ShardSpec& spec);

  /// Does what the kernel `apply` does, on operands of one spec.
  ExpressionId apply(Function function, DType dtype, std::span<const ExpressionId> operands);
  ExpressionId apply(Function function, DType dtype, std::initializer_list<ExpressionId> operands) {
    return apply(function, dtype, std::span(operands));
  }
  /// Returns `value` itself if it has the dtype already.
  ExpressionId cast(ExpressionId value, DType dtype);
  ExpressionId compute(Opcode opcode, DType dtype, std::span<const ExpressionId> operands,
                       Function function = Function::kAdd);

  ExpressionId gather(ExpressionId source, IndexMap map, const ShardSpec& spec);
  /// Returns `value` broadcast to `spec`, which is `value` itself if it has that spec.
  ExpressionId broadcast(ExpressionId value, const ShardSpec& spec);
  /// Returns a new expression that is equal to `value`.
  ExpressionId copy(ExpressionId value);
  /// `base` has the spec `spec`, and the dtype of `value`.
  ExpressionId overlay(ExpressionId base, ExpressionId value, IndexMap map, const ShardSpec& spec);
  /// With `is_across_ranks`, there is one total, which the ranks combine. Otherwise each rank gets
  /// the totals of its own terms.
  ExpressionId reduce(ReduceOp op, ExpressionId terms, const ShardSpec& totals,
                      bool is_across_ranks);
  ExpressionId store(ExpressionId value, Store store);

  /// Adds an expression of another graph, which is no input or store, with new operands.
  ExpressionId import(const ExpressionGraph& other, ExpressionId id,
                      const std::array<ExpressionId, kMostOperands>& operands);
  /// Makes an expression an input that has this shard.
  void replace_with_input(ExpressionId id, Tensor shard);
  /// Drops the tensors of the inputs that are not marked as needed, and unless `keeps_stores` is
  /// set, the targets of the stores.
  void release_tensors(const std::vector<bool>& is_needed, bool keeps_stores);
  void clear();

  int size() const { return static_cast<int>(expressions_.size()); }
  const Expression& operator[](ExpressionId id) const { return expressions_[id]; }
  const ShardSpec& spec_of(ExpressionId id) const { return specs_[expressions_[id].spec]; }
  const Tensor& tensor_of(ExpressionId id) const { return tensors_[expressions_[id].detail]; }
  Tensor& tensor_of(ExpressionId id) { return tensors_[expressions_[id].detail]; }
  const Scalar& number_of(ExpressionId id) const { return numbers_[expressions_[id].detail]; }
  const Shape& steps_of(ExpressionId id) const { return steps_[expressions_[id].detail]; }
  const IndexMap& map_of(ExpressionId id) const { return maps_[expressions_[id].detail]; }
  const Store& store_of(ExpressionId id) const { return stores_[expressions_[id].detail]; }
  Store& store_of(ExpressionId id) { return stores_[expressions_[id].detail]; }

  /// Returns the expressions that communicate and have not been replaced, in order.
  const std::vector<ExpressionId>& communicating() const { return communicating_; }
  /// Marks the `roots` and all that they are made from.
  std::vector<bool> needed_by(std::span<const ExpressionId> roots) const;

  /// Returns a hash of everything but the numbers, the tensors' strides and the names. Ranks that
  /// have deferred the same operators get the same.
  uint64_t hash() const { return hash_; }
  /// Returns a hash of the strides of this rank's tensors, and of what the stores may overwrite.
  uint64_t hash_of_memory() const;

 private:
  ExpressionId add(Expression expression, uint64_t detail_hash = 0);
  ExpressionId add_mapped(Expression expression, IndexMap map);
  ExpressionId number_under(const Scalar& value, int spec);
  int index_of(const ShardSpec& spec);
  // Sets `communicates`, and returns false if the read is refused.
  bool check_reach(Expression& expression, const IndexMap& map, const ShardSpec& spec);

  std::vector<Expression> expressions_;
  std::vector<ShardSpec> specs_;
  std::vector<uint64_t> spec_hashes_;
  std::vector<Tensor> tensors_;
  std::vector<Scalar> numbers_;
  std::vector<Shape> steps_;
  std::vector<IndexMap> maps_;
  std::vector<Store> stores_;
  std::vector<ExpressionId> communicating_;
  uint64_t hash_ = 0;
  const char* name_ = "";
  uint64_t lineage_ = 0;
  const char* refusal_ = nullptr;
};

}  // namespace shardtensor::internal
