#include "shardtensor/fusion/expression_graph.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/kernels/cpu/tile_program.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kForbidden = "it needs messages, and no_communication is in force";

}  // namespace

bool is_ordinary(const Scalar& number) {
  const auto holds_as = [&](auto value) {
    std::memcpy(&value, number.data(), sizeof value);
    return std::isfinite(value) && value != 0;
  };
  return number.dtype() == DType::kFloat32 ? holds_as(0.0F)
                                           : number.dtype() == DType::kFloat64 && holds_as(0.0);
}

void ExpressionGraph::begin_operator(const char* name, uint64_t lineage) {
  name_ = name;
  lineage_ = lineage;
  refusal_ = nullptr;
}

ExpressionId ExpressionGraph::refuse(const char* reason) {
  refusal_ = reason;
  return kRefused;
}

int ExpressionGraph::index_of(const ShardSpec& spec) {
  const uint64_t hash = spec.layout().hash();
  for (size_t index = specs_.size(); index-- > 0;) {
    if (spec_hashes_[index] == hash) return static_cast<int>(index);
  }
  specs_.push_back(spec);
  spec_hashes_.push_back(hash);
  return static_cast<int>(specs_.size()) - 1;
}

ExpressionId ExpressionGraph::add(Expression expression, uint64_t detail_hash) {
  uint64_t word = 0;
  for (const auto part :
       {static_cast<uint8_t>(expression.kind), static_cast<uint8_t>(expression.dtype),
        static_cast<uint8_t>(expression.opcode), static_cast<uint8_t>(expression.function),
        static_cast<uint8_t>(expression.reduction), static_cast<uint8_t>(expression.communicates)})
    word = word << 8 | part;
  for (const ExpressionId operand : expression.operands) word = combine_hashes(word, operand);
  word = combine_hashes(combine_hashes(word, detail_hash), spec_hashes_[expression.spec]);
  hash_ = Hash().add(combine_hashes(hash_, word)).value();
  if (expression.name[0] == '\0') {
    expression.name = name_;
    expression.lineage = lineage_;
  }
  if (expression.communicates) communicating_.push_back(size());
  expressions_.push_back(expression);
  return size() - 1;
}

ExpressionId ExpressionGraph::input(const Tensor& shard, const ShardSpec& spec) {
  tensors_.push_back(shard);
  return add({.kind = Expression::Kind::kInput,
              .dtype = shard.dtype(),
              .spec = index_of(spec),
              .detail = static_cast<int>(tensors_.size()) - 1});
}

ExpressionId ExpressionGraph::number_under(const Scalar& value, int spec) {
  numbers_.push_back(value);
  return add({.kind = Expression::Kind::kNumber,
              .dtype = value.dtype(),
              .spec = spec,
              .detail = static_cast<int>(numbers_.size()) - 1},
             is_ordinary(value) ? 1 : 0);
}

ExpressionId ExpressionGraph::number(const Scalar& value, const ShardSpec& spec) {
  return number_under(value, index_of(spec));
}

ExpressionId ExpressionGraph::positions(const Shape& steps, const ShardSpec& spec) {
  steps_.push_back(steps);
  return add({.kind = Expression::Kind::kPositions,
              .dtype = DType::kInt64,
              .spec = index_of(spec),
              .detail = static_cast<int>(steps_.size()) - 1},
             Hash().add_all(steps).value());
}

ExpressionId ExpressionGraph::compute(Opcode opcode, DType dtype,
                                      std::span<const ExpressionId> operands, Function function) {
  if (std::ranges::count(operands, kRefused) != 0) return kRefused;
  const int spec = expressions_[operands[0]].spec;
  const auto is_number = [&](ExpressionId id) {
    return expressions_[id].kind == Expression::Kind::kNumber;
  };
  if (std::ranges::all_of(operands, is_number)) {
    std::array<Scalar, kMostOperands> values;
    for (size_t index = 0; index < operands.size(); ++index)
      values[index] = number_of(operands[index]);
    return number_under(cpu::evaluate_instruction({opcode, dtype, function},
                                                  std::span(values).first(operands.size())),
                        spec);
  }
  Expression expression = {.kind = Expression::Kind::kCompute,
                           .dtype = dtype,
                           .spec = spec,
                           .opcode = opcode,
                           .function = function};
  for (size_t index = 0; index < operands.size(); ++index)
    expression.operands[index] = operands[index];
  return add(expression);
}

ExpressionId ExpressionGraph::cast(ExpressionId value, DType dtype) {
  if (value == kRefused || expressions_[value].dtype == dtype) return value;
  return compute(Opcode::kCast, dtype, {&value, 1});
}

ExpressionId ExpressionGraph::apply(Function function, DType dtype,
                                    std::span<const ExpressionId> operands) {
  const DType working = working_dtype(dtype);
  std::array<ExpressionId, kMostOperands> converted = {};
  for (size_t index = 0; index < operands.size(); ++index) {
    const bool is_condition = function == Function::kWhere && index == 0;
    converted[index] = cast(operands[index], is_condition ? DType::kBool : working);
  }
  const bool gives_bool = is_predicate(function);
  const ExpressionId result = compute(Opcode::kApply, gives_bool ? DType::kBool : working,
                                      std::span(converted).first(operands.size()), function);
  return gives_bool ? result : cast(result, dtype);
}

bool ExpressionGraph::check_reach(Expression& expression, const IndexMap& map,
                                  const ShardSpec& spec) {
  const MapReach reach = reach_of(map, spec.layout(), spec_of(expression.operands[0]).layout());
  expression.communicates = reach == MapReach::kOtherShards;
  if (reach == MapReach::kOtherLayout) {
    refuse("an operand is sharded along other axes than the result");
    return false;
  }
  if (expression.communicates && thread_context.is_communication_forbidden) {
    refuse(kForbidden);
    return false;
  }
  return true;
}

ExpressionId ExpressionGraph::add_mapped(Expression expression, IndexMap map) {
  expression.detail = static_cast<int>(maps_.size());
  return add(expression, maps_.emplace_back(std::move(map)).hash());
}

ExpressionId ExpressionGraph::gather(ExpressionId source, IndexMap map, const ShardSpec& spec) {
  if (source == kRefused) return kRefused;
  Expression expression = {Expression::Kind::kGather,
                           expressions_[source].dtype,
                           index_of(spec),
                           {source, kRefused, kRefused}};
  if (!check_reach(expression, map, spec)) return kRefused;
  // Another rank may hold this number as a tensor, so a read across ranks is deferred all the same.
  if (expressions_[source].kind == Expression::Kind::kNumber && !expression.communicates)
    return number_under(Scalar(number_of(source)), expression.spec);
  return add_mapped(expression, std::move(map));
}

ExpressionId ExpressionGraph::broadcast(ExpressionId value, const ShardSpec& spec) {
  if (value == kRefused || spec_hashes_[expressions_[value].spec] == spec.layout().hash())
    return value;
  return gather(value, IndexMap::broadcast(spec_of(value).shape(), spec.shape()), spec);
}

ExpressionId ExpressionGraph::copy(ExpressionId value) {
  if (value == kRefused) return kRefused;
  const ShardSpec spec = spec_of(value);
  return gather(value, IndexMap::identity(spec.shape()), spec);
}

ExpressionId ExpressionGraph::overlay(ExpressionId base, ExpressionId value, IndexMap map,
                                      const ShardSpec& spec) {
  if (base == kRefused || value == kRefused) return kRefused;
  Expression expression = {Expression::Kind::kOverlay,
                           expressions_[value].dtype,
                           index_of(spec),
                           {value, base, kRefused}};
  return check_reach(expression, map, spec) ? add_mapped(expression, std::move(map)) : kRefused;
}

ExpressionId ExpressionGraph::reduce(ReduceOp op, ExpressionId terms, const ShardSpec& totals,
                                     bool is_across_ranks) {
  if (terms == kRefused) return kRefused;
  if (is_across_ranks && thread_context.is_communication_forbidden) return refuse(kForbidden);
  const DType dtype = expressions_[terms].dtype;
  return add({.kind = Expression::Kind::kReduce,
              .dtype = widest(dtype),
              .spec = index_of(totals),
              .operands = {terms, kRefused, kRefused},
              .reduction = op,
              .communicates = is_across_ranks});
}

ExpressionId ExpressionGraph::store(ExpressionId value, Store store) {
  const uint64_t hash = store.part.hash();
  stores_.push_back(std::move(store));
  return add({Expression::Kind::kStore,
              expressions_[value].dtype,
              expressions_[value].spec,
              {value, kRefused, kRefused},
              static_cast<int>(stores_.size()) - 1},
             hash);
}

ExpressionId ExpressionGraph::import(const ExpressionGraph& other, ExpressionId id,
                                     const std::array<ExpressionId, kMostOperands>& operands) {
  using enum Expression::Kind;
  Expression expression = other[id];
  if (expression.kind == kNumber) return number(other.number_of(id), other.spec_of(id));
  if (expression.kind == kPositions) return positions(other.steps_of(id), other.spec_of(id));
  expression.spec = index_of(other.spec_of(id));
  expression.operands = operands;
  const bool has_map = expression.kind == kGather || expression.kind == kOverlay;
  return has_map ? add_mapped(expression, other.map_of(id)) : add(expression);
}

void ExpressionGraph::replace_with_input(ExpressionId id, Tensor shard) {
  Expression& expression = expressions_[id];
  expression = {.kind = Expression::Kind::kInput,
                .dtype = expression.dtype,
                .spec = expression.spec,
                .detail = static_cast<int>(tensors_.size())};
  tensors_.push_back(std::move(shard));
  std::erase(communicating_, id);
  hash_ = Hash().add(hash_).add(id).value();
}

void ExpressionGraph::release_tensors(const std::vector<bool>& is_needed, bool keeps_stores) {
  for (ExpressionId id = 0; id < size(); ++id) {
    if (expressions_[id].kind == Expression::Kind::kInput && !is_needed[id]) tensor_of(id) = {};
  }
  if (!keeps_stores) stores_.clear();
}

void ExpressionGraph::clear() {
  expressions_.clear();
  specs_.clear();
  spec_hashes_.clear();
  tensors_.clear();
  numbers_.clear();
  steps_.clear();
  maps_.clear();
  stores_.clear();
  communicating_.clear();
  hash_ = 0;
}

std::vector<bool> ExpressionGraph::needed_by(std::span<const ExpressionId> roots) const {
  std::vector<bool> is_needed(expressions_.size());
  for (const ExpressionId root : roots) is_needed[root] = true;
  for (ExpressionId id = size() - 1; id >= 0; --id) {
    if (is_needed[id])
      expressions_[id].for_each_operand([&](ExpressionId operand) { is_needed[operand] = true; });
  }
  return is_needed;
}

uint64_t ExpressionGraph::hash_of_memory() const {
  Hash hash;
  for (const Tensor& tensor : tensors_) hash.add_all(tensor.strides());
  for (const Store& store : stores_)
    hash.add_all(store.target.strides()).add(store.input).add(store.is_shared);
  return hash.value();
}

}  // namespace shardtensor::internal
