#include "shardtensor/autograd/leaf_gradients.h"

#include <algorithm>
#include <set>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

// Whether nothing else can reach its elements, which lie as those of a new tensor do.
bool is_spare(const ShardTensor& x) {
  const TensorState& state = x.state(operation());
  const Tensor& part = state.local;
  return x.shared_state().use_count() == 1 && state.ungrouped_events == nullptr &&
         state.halo == nullptr && state.shared == nullptr && state.holders.empty() &&
         part.storage().is_private() && !part.storage().refuses_writes() && part.is_contiguous() &&
         part.storage_bytes() == part.numel() * item_size(part.dtype());
}

void accumulate_in_leaf(Node& leaf, const ShardTensor& gradient) {
  const auto& [spec, dtype] = leaf.outputs[0];
  if (leaf.gradient.defined()) {
    leaf.gradient += gradient;
  } else if (gradient.spec() == spec && gradient.dtype() == dtype && is_spare(gradient)) {
    leaf.gradient = wrap(spec, gradient.local());
  } else {
    leaf.gradient = copy_under(gradient, spec, dtype);
  }
}

// What was passed to `backward` may be a leaf's own gradient, which is about to be added to.
void part_from_totals(std::vector<LeafTerm>& terms) {
  const auto storage_of = [](const ShardTensor& x) { return &x.local().storage(); };
  std::set<const Storage*> totals;
  for (const LeafTerm& term : terms) {
    if (term.leaf->gradient.defined()) totals.insert(storage_of(term.leaf->gradient));
  }
  for (LeafTerm& term : terms) {
    if (totals.contains(storage_of(term.gradient)))
      term.gradient = wrap(term.gradient.spec(), term.gradient.local().clone());
  }
}

// A half's gradient is float32 for as long as it would otherwise be rounded more than once.
ShardTensor in_dtype_to_wait_in(const Node& leaf, ShardTensor gradient) {
  const DType dtype = leaf.outputs[0].dtype;
  if (!is_half(dtype)) return gradient;
  const int64_t terms = pending_terms(gradient.spec().layout());
  if (gradient.dtype() != dtype) return terms > 1 ? gradient : astype(gradient, dtype);
  return terms > 2 ? wrap(gradient.spec(), gradient.local().astype(DType::kFloat32)) : gradient;
}

}  // namespace

void LeafGradients::add(const std::shared_ptr<Node>& leaf, ShardTensor gradient) {
  LeafTerm term = {leaf->original != nullptr ? leaf->original : leaf,
                   in_dtype_to_wait_in(*leaf, std::move(gradient))};
  const std::optional<GradientBucket::Route> route = GradientBucket::route_for(term);
  if (!route) return summed_.push_back(std::move(term));
  permit_move("backward", term.gradient.spec().layout(), term.spec().layout());
  auto bucket = std::ranges::find(filling_, *route, &GradientBucket::route);
  if (bucket == filling_.end()) bucket = filling_.emplace(bucket, *route);
  bucket->add(std::move(term));
  if (bucket->bytes() >= bucket_bytes_) launch(bucket);
}

void LeafGradients::launch(Buckets::iterator bucket) {
  advance();
  in_flight_.splice(in_flight_.end(), filling_, bucket);
  bucket->start();
}

void LeafGradients::advance() {
  for (auto bucket = in_flight_.begin(); bucket != in_flight_.end();)
    bucket = bucket->advance(summed_) ? in_flight_.erase(bucket) : std::next(bucket);
}

void LeafGradients::finish() {
  for (GradientBucket& bucket : filling_) bucket.start();
  in_flight_.splice(in_flight_.end(), filling_);
  while (!in_flight_.empty()) advance();
  part_from_totals(summed_);
  for (LeafTerm& term : summed_) {
    const ShardTensor gradient = std::move(term.gradient);
    const OperatorCall call("backward", gradient);
    accumulate_in_leaf(*term.leaf, gradient);
  }
}

}  // namespace shardtensor::internal
