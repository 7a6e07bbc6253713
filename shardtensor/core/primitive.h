#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <concepts>
#include <memory>
#include <span>

#include "shardtensor/core/graph.h"
#include "shardtensor/core/lineage.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

/// These types hold the operands or results of a primitive. An undefined tensor stands for one that
/// is left out, or for a derivative that is 0.
using Tensors = absl::InlinedVector<ShardTensor, 4>;
using Inputs = std::span<const ShardTensor>;

class LazyEvaluator;
struct View;

/// Says which inputs of a primitive need a gradient.
struct WantedInputs {
  bool operator[](int input) const { return edges[input].needs_gradient(); }

  std::span<const GradEdge> edges;
};

/// Holds what the reverse derivative of a primitive is computed from.
struct BackwardContext {
  const ShardTensor& gradient() const { return gradients[0]; }
  bool wants(int input) const { return wanted[input]; }
  /// Returns the spec of an input that is wanted.
  const ShardSpec& spec_of(int input) const { return edges[input].spec(); }
  /// Returns `fn(input)` for each input that is wanted, and undefined tensors for the others.
  Tensors for_each_wanted(absl::FunctionRef<ShardTensor(int input)> fn) const;

  /// There is one gradient per output. It is undefined if the loss does not depend on that output.
  Inputs gradients;
  /// These are the inputs and outputs, of which only those that the primitive saves are defined.
  Inputs inputs;
  Inputs outputs;
  std::span<const GradEdge> edges;
  std::span<const bool> wanted;
  /// This says whether the gradients will themselves be differentiated, and so have to come from
  /// operators.
  bool is_differentiated = false;
  /// This says whether the graph has to serve another pass.
  bool retains_graph = false;
  /// This says whether the pass adds to the gradients of all leaves, as `backward` does and `grad`
  /// does not.
  bool accumulates_in_leaves = false;
};

/// Holds what the forward derivative of a primitive is computed from.
struct ForwardContext {
  const ShardTensor& tangent() const { return tangents[0]; }
  /// Runs the same primitive on other inputs.
  Tensors dispatch_on(Inputs others) const;

  const std::shared_ptr<const Primitive>& primitive;
  Inputs inputs;
  Inputs outputs;
  /// There is one tangent per input, with that input's shape and dtype but under any spec. At least
  /// one is defined.
  Inputs tangents;
};

/// A `Primitive` is an operator with its attributes, as a value. `dispatch` runs it. An operator
/// that can be composed of others is a plain function instead.
class Primitive {
 public:
  /// Says how the results relate to the inputs.
  enum class Effect : uint8_t {
    /// The results are new tensors.
    kNew,
    /// The result shares the elements of the only input.
    kView,
    /// The last input is overwritten without being read, and is the result.
    kWrite,
  };

  virtual ~Primitive() = default;

  /// Returns a hash of the kind of primitive and of the attributes that its values depend on. It
  /// has to be the same on every rank of a correct program; see `hash_of`.
  virtual uint64_t hash() const = 0;

  /// Computes the results, each a handle that nothing else has. It may communicate and use
  /// operators, none of which is recorded.
  virtual Tensors evaluate(Inputs inputs) const = 0;

  /// Inside `compile`, this adds the primitive to the evaluator's graph in place of `evaluate`. The
  /// inputs are on the CPU, and are neither empty nor `Partial`. If it returns no result, or an
  /// undefined one, `evaluate` runs after all. By default it returns none.
  virtual Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const;

  /// Computes the reverse derivative with operators, and returns one gradient per input. Each may
  /// have any layout and inexact dtype, and any shape that its input broadcasts to. By default it
  /// throws.
  virtual Tensors vjp(const BackwardContext& context) const;

  /// Computes the forward derivative with operators, and returns one tangent per output. Each may
  /// have any layout and inexact dtype, and any shape that broadcasts to its output. By default it
  /// throws.
  virtual Tensors jvp(const ForwardContext& context) const;

  // These say which tensors `vjp` reads. Only those are kept until `backward`.
  virtual bool saves_input(int /*input*/, WantedInputs /*wanted*/) const { return false; }
  virtual bool saves_outputs(WantedInputs /*wanted*/) const { return false; }
  /// Returns the number of trailing outputs that have no derivative and are always saved.
  virtual int residual_count() const { return 0; }

  /// Returns whether ranks have to agree on how the inputs were computed.
  virtual bool passes_on_lineage() const { return true; }
  /// Returns whether `output` depends on some input that is being differentiated, given that there
  /// is one.
  virtual bool output_depends_on_inputs(int /*output*/, Inputs /*inputs*/) const { return true; }
  /// If the outputs are parts of the only input, this returns the view that gives each. `backward`
  /// then adds their gradients straight to their places, and does not call `vjp`.
  virtual std::span<const View> parts_taken() const;

  Effect effect() const { return effect_; }

 protected:
  explicit Primitive(Effect effect = Effect::kNew) : effect_(effect) {}
  Primitive(const Primitive&) = default;
  Primitive& operator=(const Primitive&) = default;

 private:
  Effect effect_;
};

/// A `LinearPrimitive` is linear in its inputs taken together, and so is its own forward
/// derivative.
class LinearPrimitive : public Primitive {
 public:
  Tensors jvp(const ForwardContext& context) const override;

 protected:
  using Primitive::Primitive;
};

/// Returns what `Primitive::defer` does for a primitive that cannot be fused for this `reason`.
Tensors refused(LazyEvaluator& evaluator, const char* reason);

/// Runs `primitive`, gives its results their lineage, and records it for derivatives. `to_keep`
/// makes a lasting copy of it, and is called only if that is needed. It runs inside an
/// `OperatorCall`, which has checked the inputs.
Tensors dispatch_primitive(const Primitive& primitive, Inputs inputs,
                           absl::FunctionRef<std::shared_ptr<const Primitive>()> to_keep);

/// Runs a primitive, and returns all its results.
template <std::derived_from<Primitive> P>
Tensors dispatch_all(const P& primitive, Inputs inputs) {
  return dispatch_primitive(primitive, inputs,
                            [&] { return std::make_shared<const P>(primitive); });
}

/// Runs a primitive, and returns its first result.
template <std::derived_from<Primitive> P>
ShardTensor dispatch(const P& primitive, Inputs inputs) {
  return std::move(dispatch_all(primitive, inputs)[0]);
}
template <std::derived_from<Primitive> P>
ShardTensor dispatch(const P& primitive, const ShardTensor& input) {
  return dispatch(primitive, Inputs(&input, 1));
}

/// Runs `kernels`, which compute gradients on local parts, and gives the results a lineage. They
/// cannot be differentiated, so a `vjp` uses this only if `context.is_differentiated` is false.
Tensors run_gradient_kernels(const BackwardContext& context, absl::FunctionRef<Tensors()> kernels);

}  // namespace shardtensor::internal
