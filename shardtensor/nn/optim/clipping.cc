#include "shardtensor/nn/clipping.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

constexpr const char* kClipping = "clip_grad_norm";

// Returns whether this rank's shard counts towards the norm. Among replicas, only the first does.
bool counts_here(const ShardTensor& x) {
  if (!x.mesh().is_member()) return false;
  const Shape place = x.mesh().coordinate();
  for (int axis = 0; axis < place.size(); ++axis) {
    if (x.placements()[axis].is_replicate() && place[axis] != 0) return false;
  }
  return true;
}

// Returns the norm of this rank's shards taken together. It waits for a GPU only once.
double norm_of_parts(const std::vector<ShardTensor>& gradients, double ord) {
  std::vector<ShardTensor> norms;
  for (const ShardTensor& gradient : gradients) {
    const Tensor& part = gradient.local();
    if (part.numel() == 0) continue;
    const ShardTensor own = wrap(replicated_spec(own_mesh(gradient.mesh()), part.shape()), part);
    const OperatorCall call(kClipping, own);
    const ShardTensor length = wide_norm(own, ord);
    norms.push_back(norms.empty() ? length : to_mesh(length, norms[0].mesh()));
  }
  return norms.empty() ? 0 : norm(stack(norms), {}, {.ord = ord}).item<double>();
}

double norm_of_numbers(const std::vector<double>& numbers, double ord) {
  if (std::ranges::any_of(numbers, [](double number) { return std::isnan(number); })) return NAN;
  const double largest = std::ranges::max(numbers);
  if (largest == 0 || std::isinf(largest) || std::isinf(ord)) return largest;
  double total = 0;
  for (const double number : numbers) total += std::pow(number / largest, ord);
  return largest * std::pow(total, 1 / ord);
}

// An operator would round the factor to the gradient's dtype, where it may be coarse or even 0.
void scale_gradient(const ShardTensor& gradient, double factor) {
  const bool is_tiny = factor < std::numeric_limits<float>::min();
  const DType working = is_tiny ? widest(gradient.dtype()) : at_least_single(gradient.dtype());
  const OperatorCall call(kClipping, gradient);
  gradient.state(kClipping).storage().begin_write(kClipping);
  gradient.shared_state()->lineage.note_write(hash_of("scale", lineage_of(gradient), factor));
  apply(Function::kMultiply, working, gradient.local(),
        {gradient.local(), Scalar(factor).to(working, kClipping)});
}

}  // namespace

double clip_grad_norm(const NamedTensors& parameters, double max_norm, const ClipOptions& options) {
  if (!(max_norm >= 0 && options.ord > 0)) {
    fail_argument("%s: got max_norm %g and ord %g; give 0 or more, and a positive order", kClipping,
                  max_norm, options.ord);
  }
  std::vector<ShardTensor> gradients;
  for (const auto& [name, parameter] : parameters) {
    if (has_partial(parameter.spec()))
      fail_argument("%s: \"%s\" is Partial; redistribute it", kClipping, name);
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  if (gradients.empty()) return 0;
  const no_grad guard;
  const DeviceMesh& mesh = gradients[0].mesh();
  const bool has_one_mesh =
      std::ranges::all_of(gradients, [&](const ShardTensor& x) { return x.mesh() == mesh; });
  ProcessGroup& ranks =
      has_one_mesh ? mesh.state().require_metadata_group(kClipping) : *mesh.state().world_group;
  const bool is_all_here = has_one_mesh && ranks.size() == mesh.size() &&
                           std::ranges::all_of(gradients, [](const ShardTensor& x) {
                             return std::ranges::all_of(x.placements(), &Placement::is_replicate);
                           });
  std::vector<ShardTensor> counted = gradients;
  if (!is_all_here) std::erase_if(counted, std::not_fn(counts_here));
  double total = norm_of_parts(counted, options.ord);
  if (!is_all_here) total = norm_of_numbers(gather_values(ranks, kClipping, total), options.ord);

  const double factor = max_norm / (total + 1e-6);
  if (!std::isfinite(total) || factor >= 1) return total;
  for (const ShardTensor& gradient : gradients) scale_gradient(gradient, factor);
  return total;
}

}  // namespace shardtensor::nn
