#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

class Concatenate final : public LinearPrimitive {
 public:
  // `starts` says where each part begins along `dim`, and last where they end.
  Concatenate(int dim, std::vector<int64_t> starts) : dim_(dim), starts_(std::move(starts)) {}

  uint64_t hash() const override { return hash_of("Concatenate", dim_); }

  Tensors evaluate(Inputs parts) const override {
    const ShardTensor result = allocate(operation(), joined_spec(parts), result_type(parts));
    for (size_t index = 0; index < parts.size(); ++index)
      write(place_of(result, index), parts[index]);
    return {result};
  }

  Tensors defer(Inputs parts, LazyEvaluator& evaluator) const override {
    // Planning the reads takes time in proportion to the square of their number.
    constexpr size_t kMostParts = 64;
    if (parts.size() > kMostParts) return refused(evaluator, "it has many parts");
    ExpressionGraph& graph = evaluator.graph();
    const ShardSpec spec = joined_spec(parts);
    const DType dtype = result_type(parts);
    ExpressionId joined = kZeros;
    for (size_t index = 0; index < parts.size(); ++index) {
      IndexMap place = IndexMap::identity(parts[index].shape());
      place.dims[dim_].runs = {{starts_[index], starts_[index + 1], 0, 1}};
      joined = graph.overlay(joined, graph.cast(evaluator.read(parts[index]), dtype),
                             std::move(place), spec);
    }
    return {evaluator.result(joined)};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return context.for_each_wanted([&](int input) { return place_of(context.gradient(), input); });
  }

 private:
  ShardSpec joined_spec(Inputs parts) const {
    // The largest part that is not just replicated sets the layout.
    const ShardTensor& model = *std::ranges::max_element(parts, {}, [](const ShardTensor& part) {
      return std::pair(!std::ranges::all_of(part.placements(), &Placement::is_replicate),
                       part.shape().numel());
    });
    return SpecBuilder(resolved_spec(model)).resize(dim_, starts_.back()).spec();
  }

  ShardTensor place_of(const ShardTensor& whole, size_t index) const {
    return window(whole, dim_, starts_[index], starts_[index + 1] - starts_[index]);
  }

  int dim_;
  std::vector<int64_t> starts_;
};

}  // namespace

ShardTensor concatenate(const Operands& tensors, int dim) {
  const std::vector<ShardTensor> parts = on_one_mesh("concatenate", tensors);
  const OperatorCall call("concatenate", parts);
  dim = checked_dim(dim, parts[0].ndim());
  std::vector<int64_t> starts = {0};
  for (const ShardTensor& part : parts) {
    if (part.ndim() != parts[0].ndim() ||
        without_dim(part.shape(), dim) != without_dim(parts[0].shape(), dim)) {
      throw_invalid_argument("the shapes %s and %s differ outside dimension %d",
                             to_string(parts[0].shape()), to_string(part.shape()), dim);
    }
    starts.push_back(starts.back() + part.shape()[dim]);
  }
  return dispatch(Concatenate(dim, std::move(starts)), parts);
}

ShardTensor stack(const Operands& tensors, int dim) {
  const std::vector<ShardTensor> parts = on_one_mesh("stack", tensors);
  const OperatorCall call("stack", parts);
  std::vector<ShardTensor> layers;
  for (const ShardTensor& part : parts) {
    if (part.shape() != parts[0].shape())
      throw_invalid_argument("the shapes %s and %s differ", to_string(parts[0].shape()),
                             to_string(part.shape()));
    layers.push_back(unsqueeze(part, dim));
  }
  return concatenate(layers, dim);
}

}  // namespace shardtensor
