#include "shardtensor/autograd/leaf_gradients.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

void accumulate_in(GradientSlot& slot, const ShardTensor& gradient, bool is_differentiated) {
  if (is_differentiated) {
    slot.gradient = copy_as(slot.gradient.defined() ? slot.gradient + gradient : gradient,
                            slot.spec, slot.dtype);
  } else if (slot.gradient.defined()) {
    slot.gradient += gradient;
  } else {
    const bool can_adopt =
        gradient.spec() == slot.spec && gradient.dtype() == slot.dtype && is_sole_owner(gradient);
    slot.gradient = with_lineage(
        can_adopt ? wrap(slot.spec, gradient.local()) : copy_as(gradient, slot.spec, slot.dtype),
        lineage_of(gradient));
  }
  // The history of FFTs decides where an inverse transform puts its result. A gradient would keep
  // it or not depending on how it was fused, so those of both `backward` and `grad` lose it here.
  slot.gradient.shared_state()->transforms = nullptr;
}

// What was passed to `backward` may be a leaf's own gradient, which is about to be added to.
void part_from_totals(std::vector<LeafTerm>& terms) {
  const auto storage_of = [](const ShardTensor& x) { return &x.local().storage(); };
  std::set<const Storage*> totals;
  for (const LeafTerm& term : terms) {
    if (term.slot->gradient.defined()) totals.insert(storage_of(term.slot->gradient));
  }
  for (LeafTerm& term : terms) {
    if (totals.contains(storage_of(term.gradient)))
      term.gradient =
          with_lineage(wrap(term.gradient.spec(), term.gradient.local().clone()), term.lineage);
  }
}

// A half's gradient is float32 for as long as it would otherwise be rounded more than once.
ShardTensor in_dtype_to_wait_in(DType dtype, ShardTensor gradient) {
  if (!is_half(dtype)) return gradient;
  const int64_t terms = pending_terms(gradient.spec().layout());
  if (gradient.dtype() != dtype) return terms > 1 ? gradient : astype(gradient, dtype);
  return terms > 2 ? wrap(gradient.spec(), gradient.local().astype(DType::kFloat32)) : gradient;
}

}  // namespace

void LeafGradients::add(const std::shared_ptr<GradientSlot>& slot, ShardTensor gradient) {
  const uint64_t lineage = lineage_of(gradient);
  if (is_differentiated_) return summed_.push_back({slot, std::move(gradient), lineage});
  LeafTerm term = {slot, in_dtype_to_wait_in(slot->dtype, std::move(gradient)), lineage};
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
  for (GradientBucket& bucket : in_flight_) bucket.advance();
}

void LeafGradients::finish() {
  for (GradientBucket& bucket : filling_) bucket.start();
  in_flight_.splice(in_flight_.end(), filling_);
  while (!std::ranges::all_of(in_flight_, &GradientBucket::is_complete)) advance();
  // The sums are taken in the order in which they started, which is the same on all ranks.
  for (GradientBucket& bucket : std::exchange(in_flight_, {}))
    std::ranges::move(bucket.take_sums(), std::back_inserter(summed_));
  if (!is_differentiated_) part_from_totals(summed_);
  for (LeafTerm& term : summed_) {
    const ShardTensor gradient = std::move(term.gradient);
    const OperatorCall call("backward", gradient);
    accumulate_in(*term.slot, gradient, is_differentiated_);
  }
}

}  // namespace shardtensor::internal
