#include "shardtensor/core/recipe.h"

#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/pointer_writes.h"

namespace shardtensor::internal {

Recipe::Watcher::Watcher(Tensor& input) : input_(input) { watch(&input.storage(), 1); }

void Recipe::Watcher::on_write() {
  Tensor copy = snapshot_of(input_);
  watch(nullptr, 0);
  input_ = std::move(copy);
}

Recipe::Recipe(ExpressionGraph graph, std::span<const ExpressionId> saved, uint64_t generation)
    : graph_(std::move(graph)) {
  const std::vector<bool> is_needed = graph_.needed_by(saved);
  graph_.release_tensors(is_needed, /*keeps_stores=*/false);
  for (ExpressionId id = 0; id < graph_.size(); ++id) {
    communicates_ |= is_needed[id] && graph_[id].communicates;
    if (!is_needed[id] || graph_[id].kind != Expression::Kind::kInput) continue;
    Tensor& input = graph_.tensor_of(id);
    if (input.storage().is_exposed()) {
      input = snapshot_of(input, generation);
    } else {
      watchers_.emplace_front(input);
    }
  }
}

void Recipe::produce(const Storage& storage) {
  const std::shared_ptr<Recipe> self = shared_from_this();
  if (is_producing_) return;
  const ScopedValue is_producing(is_producing_, true);
  const LazyScope scope(LazyScope::kKeepMode);
  scope.evaluator().recompute(*this, storage);
}

}  // namespace shardtensor::internal
