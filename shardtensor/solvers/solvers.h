#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

/// A `LinearMap` holds any callable that takes a `ShardTensor` and returns one of the same shape.
/// It copies or moves the callable, or refers to one that allows neither. Copies of the map share
/// it.
class LinearMap {
 public:
  LinearMap() = default;

  template <typename Fn>
    requires(!std::same_as<std::remove_cvref_t<Fn>, LinearMap> &&
             std::is_invocable_r_v<ShardTensor, Fn&, const ShardTensor&>)
  // NOLINTNEXTLINE(google-explicit-constructor,bugprone-forwarding-reference-overload)
  LinearMap(Fn&& fn) {
    using Held = std::decay_t<Fn>;
    if constexpr (std::is_pointer_v<std::remove_cvref_t<Fn>> || std::same_as<Held, Function>) {
      if (!fn) return;
    }
    if constexpr (std::constructible_from<Held, Fn>) {
      fn_ = [held = std::make_shared<Held>(std::forward<Fn>(fn))](const ShardTensor& x) {
        return ShardTensor((*held)(x));
      };
    } else {
      fn_ = std::ref(fn);
    }
  }

  explicit operator bool() const { return fn_ != nullptr; }
  ShardTensor operator()(const ShardTensor& x) const { return fn_(x); }

 private:
  using Function = std::function<ShardTensor(const ShardTensor&)>;

  Function fn_;
};

struct SolverOptions {
  /// The solve ends once the norm of `b - apply(x)` is at most `rtol` times that of `b`, or at most
  /// `atol`.
  double rtol = 1e-5;
  double atol = 0;
  int64_t max_iterations = 10000;
  /// This approximates the inverse of `apply`. It gets no gradient.
  LinearMap preconditioner = {};
  /// The solve starts from a copy of this, or from 0 if it is undefined. It gets no gradient.
  ShardTensor first_guess = {};
  /// If this is false, a solve that fails returns its last iterate instead of throwing.
  bool must_converge = true;
  /// `gmres` restarts after this many iterations. It keeps one vector for each, or two with a
  /// preconditioner.
  int64_t restart = 30;
};

struct SolverResult {
  /// The solution is a new tensor with the shape, dtype, layout and halo of `b`.
  ShardTensor x;
  int64_t iterations = 0;
  /// This is the norm of `b - apply(x)` over that of `b`, computed afresh from `x`.
  double residual = 0;
};

/// Solves `apply(x) = b` by conjugate gradients. `apply` is linear, symmetric or Hermitian, and
/// definite, or semidefinite with `b` in its range. It leaves its argument unchanged, and may
/// return any layout, its argument, or a buffer of its own. If `b` has a halo, so has that
/// argument.
///
/// Collective over the members of the mesh of `b`. Throws `kNoConvergence` on all of them, with the
/// residual, if the solve does not converge. Outside the mesh, `iterations` and `residual` are 0.
///
/// `x` has derivatives by `b` and by what `apply` captures, each at the cost of one more solve.
/// Those replay the operators of `apply`. If it uses `stencil`, `map` or pointers, they call a copy
/// of it instead, so what it captures has to live and stay unchanged until `backward`.
SolverResult cg(const LinearMap& apply, const ShardTensor& b, const SolverOptions& options = {});

/// Works as `cg` does, by restarted GMRES, for an `apply` that need be neither symmetric nor
/// definite. `backward` needs its transpose, and so throws unless it is written with operators.
SolverResult gmres(const LinearMap& apply, const ShardTensor& b, const SolverOptions& options = {});

}  // namespace shardtensor
