#pragma once

// This file declares the graph that operators record for `backward`, and the tangents that they
// carry for `jvp`.

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardtensor/base/random_state.h"
#include "shardtensor/core/saved.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

class Primitive;
class LazyEvaluator;
struct Node;

/// Refers to one result of a node. Without a node, the value is a constant to every derivative.
struct GradEdge {
  /// Returns whether `backward` goes along this edge. A node may also exist only to hold tangents.
  bool needs_gradient() const;
  const ShardSpec& spec() const;

  std::shared_ptr<Node> node;
  int output = 0;
};

/// A gradient is accumulated in a slot. A leaf tensor owns one, and its node only observes it,
/// because a gradient that was made with `create_graph` refers back to that node.
struct GradientSlot {
  ShardSpec spec;
  DType dtype;
  ShardTensor gradient = {};
  /// These `Partial` terms, each of another spec, have yet to be summed over the ranks and added to
  /// the gradient. A `backward` that does not synchronise leaves them.
  std::vector<ShardTensor> unsummed = {};
};

/// This is one call of `jvp` that is in progress. Calls may be nested, and each has its own
/// tangents.
struct TangentLevel {
  TangentLevel();
  TangentLevel(const TangentLevel&) = delete;
  TangentLevel& operator=(const TangentLevel&) = delete;
  /// Frees the tangents that the `holders` have for this level.
  ~TangentLevel();

  uint64_t id;
  TangentLevel* outer;
  /// This is `nodes_made_so_far()` at the start of the call.
  uint64_t nodes_before;
  /// These nodes may outlive the call. A tangent that needs a gradient can refer to its own node.
  std::vector<std::weak_ptr<Node>> holders;
};

/// A node stands for one call of a primitive, or for a leaf.
struct Node : std::enable_shared_from_this<Node> {
  struct Tangent {
    uint64_t level;
    ShardTensor value;
  };
  struct Output {
    ShardSpec spec;
    DType dtype;
    std::vector<Tangent> tangents = {};
  };

  Node(const char* operation_name, std::span<const ShardTensor> results);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  bool is_leaf() const { return needs_gradient && primitive == nullptr; }

  const char* name;
  /// The serial number rises with time, so that every rank goes back through its nodes in the same
  /// order.
  uint64_t serial;
  absl::InlinedVector<Output, 1> outputs;

  /// This says whether `backward` can reach the node. If not, the members below are empty.
  bool needs_gradient = false;
  std::shared_ptr<const Primitive> primitive;
  std::vector<GradEdge> inputs;
  /// This holds the inputs and then the outputs, with null for those that `vjp` does not read. It
  /// is empty if `vjp` reads none.
  std::vector<std::shared_ptr<Saved>> saved;
  /// If the primitive was fused, this is `LazyEvaluator::call` of its compiled call. Otherwise it
  /// is 0.
  uint64_t compiled_call = 0;
  bool has_freed_saved = false;
  /// The gradient of a leaf goes into this slot.
  std::weak_ptr<GradientSlot> slot;
};

inline bool GradEdge::needs_gradient() const { return node != nullptr && node->needs_gradient; }
inline const ShardSpec& GradEdge::spec() const { return node->outputs[output].spec; }

/// Returns the serial number of the latest node. All later nodes have higher ones.
uint64_t nodes_made_so_far();

/// Lets a checkpoint follow the operators that run on this thread.
class SavedTensorHooks {
 public:
  /// This is called before an operator reads `operand`.
  virtual void see(const ShardTensor& operand) = 0;
  /// Returns what keeps `tensor` for a gradient.
  virtual std::shared_ptr<Saved> save(const ShardTensor& tensor) = 0;
  /// Returns the state for one draw from a generator, which it advances.
  virtual RandomState draw(RandomState& generator) = 0;
  /// Returns whether these operators have run before, so that their side effects are not wanted
  /// again.
  virtual bool is_repeating() const = 0;

 protected:
  ~SavedTensorHooks() = default;
};

// The next three functions ignore undefined tensors.

/// Returns whether an operator on `inputs` has to record itself for `backward`.
bool needs_gradient(std::span<const ShardTensor> inputs);
/// Returns whether one of the `inputs` has a tangent that an operator has to propagate.
bool has_tangent(std::span<const ShardTensor> inputs);
/// Returns whether one of the `inputs` needs a gradient or has a tangent.
inline bool is_differentiated(std::span<const ShardTensor> inputs) {
  return needs_gradient(inputs) || has_tangent(inputs);
}

inline bool needs_gradient(const ShardTensor& input) { return needs_gradient({&input, 1}); }
inline bool has_tangent(const ShardTensor& input) { return has_tangent({&input, 1}); }
inline bool is_differentiated(const ShardTensor& input) { return is_differentiated({&input, 1}); }

/// Returns whether `backward` keeps the gradient of `tensor`.
bool is_leaf(const ShardTensor& tensor);

/// Throws in the name of `name` if `tensor` has a derivative, which the call would drop.
void refuse_gradient(const char* name, const ShardTensor& tensor);

/// Throws in the name of `name` if the elements of `tensor` have a tangent that an operator would
/// not see. That is so for a view that was made under `no_grad` before the `jvp` began, and for a
/// tensor that the function of a `local_map` has captured.
void refuse_hidden_tangent(const char* name, const ShardTensor& tensor);

/// Throws unless `target` may be overwritten with something computed from `sources`: it is neither
/// a leaf nor a view of one.
void require_writable(const char* name, const ShardTensor& target,
                      std::span<const ShardTensor> sources = {});

/// Returns the edge to the node that produced the present value of `tensor`.
GradEdge grad_edge_of(const ShardTensor& tensor);

/// Adds a call of `primitive` to the graph, and computes the tangents of its `outputs`. The
/// `evaluator` is null unless the primitive was deferred.
void record(const std::shared_ptr<const Primitive>& primitive, std::span<const ShardTensor> inputs,
            std::span<const ShardTensor> outputs, const LazyEvaluator* evaluator);

/// Returns the tangent that `edge` has for a call of `jvp`, which is undefined if it is 0.
ShardTensor tangent_of(const GradEdge& edge, const TangentLevel& level);
void set_tangent(const GradEdge& edge, TangentLevel& level, ShardTensor tangent);

/// Returns a tensor that shares the storage and halo of `tensor`, and is the result that `edge`
/// refers to.
ShardTensor attached(const ShardTensor& tensor, GradEdge edge);
/// Returns a constant that shares the storage and halo of `tensor`.
inline ShardTensor detached(const ShardTensor& tensor) { return attached(tensor, {}); }

/// Records that the program is taking the values of `tensor` out of the graph. The gradient
/// function of an `Operator` that does so cannot be differentiated.
void note_leaving_graph(const ShardTensor& tensor);

}  // namespace shardtensor::internal
