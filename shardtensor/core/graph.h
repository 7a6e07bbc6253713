#pragma once

// What operators record for `backward`.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardtensor/base/random_state.h"
#include "shardtensor/core/saved.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

struct Node;

/// One result of a node. With no node, the value needs no gradient.
struct GradEdge {
  std::shared_ptr<Node> node;
  int output = 0;
};

/// What a node's gradient is computed from.
struct BackwardContext {
  /// By output, and undefined for one that the loss does not depend on.
  const std::vector<ShardTensor>& gradients;
  const std::vector<ShardTensor>& saved;
  const Node& node;
  bool retains_graph;

  const ShardTensor& gradient() const { return gradients[0]; }
  bool wants(int input) const;
  /// Of an input that is wanted.
  const ShardSpec& spec_of(int input) const;
};

/// One gradient per input, of any layout and inexact dtype, and of a shape that the input
/// broadcasts to. An undefined one is 0. It holds on to no tensor but through
/// `BackwardContext::saved`.
using BackwardFn = std::function<std::vector<ShardTensor>(const BackwardContext&)>;

struct Node {
  struct Output {
    ShardSpec spec;
    DType dtype;
  };

  Node(const char* operation_name, std::span<const ShardTensor> results);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  bool is_leaf() const { return adjoint == nullptr; }

  const char* name;
  /// Rises with time, so that every rank goes back through its nodes in the same order.
  uint64_t serial;
  std::vector<Output> outputs;
  std::vector<GradEdge> inputs;
  std::vector<std::shared_ptr<Saved>> saved;
  bool has_freed_saved = false;
  BackwardFn adjoint;
  /// Of a leaf.
  ShardTensor gradient;
  /// Of a leaf that is a gathered copy of another, which gets the gradient in its place.
  std::shared_ptr<Node> original;
};

/// Lets a checkpoint follow the operators that run on this thread.
class SavedTensorHooks {
 public:
  static SavedTensorHooks*& current();

  virtual void see(const ShardTensor& operand) = 0;
  virtual std::shared_ptr<Saved> save(const ShardTensor& tensor) = 0;
  /// The state for one draw from a generator, which it advances.
  virtual RandomState draw(RandomState& generator) = 0;
  /// Whether these operators have run before, so that their side effects are not wanted again.
  virtual bool is_repeating() const = 0;

 protected:
  ~SavedTensorHooks() = default;
};

/// False under `no_grad`.
bool& is_recording();

/// Whether an operator on these, of which undefined ones do not count, has to record.
bool needs_gradient(std::span<const ShardTensor> inputs);
inline bool needs_gradient(const ShardTensor& input) { return needs_gradient({&input, 1}); }

/// Throws in the name of `name` if `tensor` needs a gradient that it would drop.
void refuse_gradient(const char* name, const ShardTensor& tensor);

GradEdge grad_edge_of(const ShardTensor& tensor);

/// Makes the inexact `results` depend on the `inputs`, if those need gradients. Undefined tensors
/// keep their places among `inputs` and `saved`.
void record_all(const char* name, std::span<const ShardTensor> results,
                std::span<const ShardTensor> inputs, std::span<const ShardTensor> saved,
                BackwardFn adjoint);

/// Likewise for one result, which it returns, with `adjoint(backward, input)` called for each
/// input that is wanted.
ShardTensor record(ShardTensor result, std::initializer_list<ShardTensor> inputs,
                   std::initializer_list<ShardTensor> saved,
                   std::function<ShardTensor(const BackwardContext&, int input)> adjoint);

/// The same value in the same storage, with its halo but no gradient.
ShardTensor detached(const ShardTensor& tensor);

/// Throws unless `target` may be overwritten: it is no leaf that needs a gradient, or view of one.
void require_writable(const char* name, const ShardTensor& target);

/// Says that `target` now has the value that came from `origin`.
void record_write(const char* name, const ShardTensor& target, const GradEdge& origin);

}  // namespace shardtensor::internal
