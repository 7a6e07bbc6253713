#include "shardtensor/solvers/recorded_map.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/solvers/vector_pass.h"

namespace shardtensor::internal {

std::optional<RecordedMap> RecordedMap::adjoint_of(SolverFunction& fn, const VectorSpace& space) {
  const uint64_t last_outside = nodes_made_so_far();
  const ShardTensor argument = MapSample::argument(space).set_requires_grad();
  RecordedMap map;
  map.argument_ = grad_edge_of(argument);
  try {
    const ScopedValue is_recording(thread_context.is_recording, true);
    const ShardTensor result = fn.with_derivatives(argument);
    map.result_ = grad_edge_of(result);
    map.variables_ = edges_leaving(map.result_, last_outside);

    const ScopedValue is_plain(thread_context.is_recording, false);
    const ScopedValue<TangentLevel*> no_tangents(thread_context.tangent_level, nullptr);
    const MapSample sample(space, result);
    const ShardTensor reverse = map(MapSample::argument(space, /*is_for_adjoint=*/true));
    if (reverse.defined() && sample.matches(MapSample(space, reverse, /*is_of_adjoint=*/true)))
      return map;
  } catch (const Error& error) {
    // The function has run without an error before, so some call refuses to be differentiated, or
    // an inner solve cannot take random values.
    if (error.code() != ErrorCode::kInvalidArgument && error.code() != ErrorCode::kNoConvergence)
      throw;
  }
  return std::nullopt;
}

ShardTensor RecordedMap::operator()(const ShardTensor& x) const {
  return run_backward({{result_, x}}, {&argument_, 1},
                      {.retain_graph = true, .create_graph = thread_context.is_recording},
                      /*accumulates_in_leaves=*/false)[0];
}

RecordedMap RecordedMap::adjoint(const VectorSpace& space) const {
  const ScopedValue is_recording(thread_context.is_recording, true);
  const ShardTensor argument = zeros(space.spec(), space.dtype()).set_requires_grad();
  RecordedMap map;
  map.argument_ = grad_edge_of(argument);
  map.result_ = grad_edge_of((*this)(argument));
  map.variables_ = variables_;
  return map;
}

ShardTensor MapSample::argument(const VectorSpace& space, bool is_for_adjoint) {
  const ShardTensor values = normal(
      space.spec(), {.dtype = space.dtype(), .generator = Generator(is_for_adjoint ? 1 : 0)});
  ShardTensor vector = space.make_argument();
  VectorPass(space).scale(vector, 1, values).run();
  return vector;
}

// Each element of the random vector is about 1, so the product is about as large as the norm of
// `value`, and so is the sum of their rounding errors in units of the precision.
MapSample::MapSample(const VectorSpace& space, const ShardTensor& value, bool is_of_adjoint) {
  const ShardTensor vector = space.conformed(value);
  const ShardTensor other = argument(space, !is_of_adjoint);
  product_ = VectorPass(space).real_dot(vector, other).run()[0].real();
  tolerance_ = std::max(100 * space.epsilon(), 1e-11) * norm_of_vector(space, vector);
}

bool MapSample::matches(const MapSample& other) const {
  return std::abs(product_ - other.product_) <= tolerance_ + other.tolerance_;
}

}  // namespace shardtensor::internal
