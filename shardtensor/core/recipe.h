#pragma once

#include <forward_list>
#include <memory>
#include <span>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/fusion/expression_graph.h"

namespace shardtensor::internal {

/// A recipe stands in for deferred tensors that only gradients still hold. Those are never stored.
/// The recipe keeps the graph that they came from with its inputs, and `backward` fuses that graph
/// into its own. It copies an input just before that is overwritten.
class Recipe final : public Producer, public std::enable_shared_from_this<Recipe> {
 public:
  /// Keeps what the expressions `saved` are made from. The graph is that of this `generation`
  /// of its evaluator.
  Recipe(ExpressionGraph graph, std::span<const ExpressionId> saved, uint64_t generation);

  const ExpressionGraph& graph() const { return graph_; }
  /// Returns whether any saved tensor is made from an expression that communicates.
  bool communicates() const { return communicates_; }

  /// Computes a tensor after all, for an operator that is not fused. It is collective if the
  /// operators that made the tensor were.
  void produce(const Storage& storage) override;

 private:
  class Watcher final : DeferredReader {
   public:
    explicit Watcher(Tensor& input);
    ~Watcher() override { watch(nullptr, 0); }

   private:
    void on_exposure() override { on_write(); }
    void on_write() override;

    Tensor& input_;
  };

  ExpressionGraph graph_;
  std::forward_list<Watcher> watchers_;
  bool is_producing_ = false;
  bool communicates_ = false;
};

}  // namespace shardtensor::internal
