#include "shardtensor/solvers/vector_pass.h"

#include <cmath>

#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/reduce/wide_reductions.h"

namespace shardtensor::internal {

VectorPass& VectorPass::append(VectorStep::Kind kind, const ShardTensor* out, const ShardTensor& x,
                               const ShardTensor& y, Number factor) {
  const Tensor* target = nullptr;
  if (out != nullptr) {
    const TensorState& state = *out->shared_state();
    state.begin_writing_owned_cells(operation());
    target = &state.local;
  } else {
    ++product_count_;
  }
  lineage_.add(lineage_of(x)).add(lineage_of(y));
  steps_.push_back({kind, target, &x.local(), &y.local(), factor});
  return *this;
}

VectorPass& VectorPass::scale(const ShardTensor& out, Number a, const ShardTensor& x) {
  return append(VectorStep::Kind::kScale, &out, x, x, a);
}

VectorPass& VectorPass::add(const ShardTensor& out, const ShardTensor& x, Number a,
                            const ShardTensor& y) {
  return append(VectorStep::Kind::kAdd, &out, x, y, a);
}

VectorPass& VectorPass::dot(const ShardTensor& x, const ShardTensor& y) {
  return append(VectorStep::Kind::kDot, nullptr, x, y, 1);
}

VectorPass& VectorPass::real_dot(const ShardTensor& x, const ShardTensor& y) {
  return append(VectorStep::Kind::kRealDot, nullptr, x, y, 1);
}

VectorPass::Products VectorPass::run() {
  const DeviceMesh& mesh = space_.spec().mesh();
  const Tensor own =
      product_count_ != 0 && mesh.is_member()
          ? fresh_totals(ReduceOp::kSum, {product_count_}, space_.dtype(), mesh.device())
          : Tensor();
  if (mesh.is_member()) run_vector_steps(steps_, own);
  if (product_count_ == 0) return {};

  const LineageScope scope(&mesh.state(), lineage_.value());
  Tensor totals = space_.summed_over_ranks(own);
  if (!mesh.is_member()) return Products(product_count_);
  if (!mesh.device().is_cpu()) {
    totals = totals.to(Device::cpu());
    mesh.state().members->check(operation());
  }
  if (is_complex(totals.dtype()))
    return {totals.elements<Number>(), totals.elements<Number>() + product_count_};
  return {totals.elements<double>(), totals.elements<double>() + product_count_};
}

double norm_of_vector(const VectorSpace& space, const ShardTensor& x) {
  constexpr double kLeastSafeSquare = 1e-250;
  const double square = VectorPass(space).real_dot(x, x).run()[0].real();
  if (square > kLeastSafeSquare && std::isfinite(square)) return std::sqrt(square);
  const ShardTensor rescaled = wide_norm(x, 2);
  return x.mesh().is_member() ? rescaled.item<double>() : 0;
}

}  // namespace shardtensor::internal
