#include "shardtensor/autograd/leaf_gradients.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/unsummed_gradients.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

// The gradient of a gathered parameter is several times the size of its shard, so a bucket of those
// waits only until it is worth a message.
constexpr int64_t kScatteredBucketBytes = 64 << 10;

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

// Returns whether the ranks hold more of a term than of its leaf, as they may of a gathered one.
bool is_less_sharded_than_leaf(const LeafTerm& term) {
  const std::vector<Placement>& own = term.gradient.placements();
  for (size_t axis = 0; axis < own.size(); ++axis) {
    if (term.spec().placements()[axis].is_shard() && !own[axis].is_shard()) return true;
  }
  return false;
}

}  // namespace

LeafGradients::~LeafGradients() {
  for (auto& [slot, terms] : taken_) slot->unsummed = std::move(terms);
}

void LeafGradients::add(const std::shared_ptr<GradientSlot>& slot, ShardTensor gradient) {
  const uint64_t lineage = lineage_of(gradient);
  if (is_differentiated_) return summed_.push_back({slot, std::move(gradient), lineage});
  LeafTerm term = {slot, in_dtype_to_wait_in(slot->dtype, std::move(gradient)), lineage};
  if (synchronizes_ && !slot->unsummed.empty()) take_unsummed(term);
  enqueue(std::move(term));
}

void LeafGradients::take_unsummed(LeafTerm& term) {
  taken_.emplace_back(term.slot, std::exchange(term.slot->unsummed, {}));
  for (const ShardTensor& earlier : taken_.back().second) {
    if (earlier.spec() != term.gradient.spec()) {
      enqueue({term.slot, earlier, lineage_of(earlier)});
      continue;
    }
    term.gradient = with_lineage(accumulator_from(term.gradient), term.lineage);
    add_own_part(term.gradient, earlier);
    term.lineage = lineage_of(term.gradient);
  }
}

void LeafGradients::enqueue(LeafTerm term) {
  const std::optional<GradientBucket::Route> route = GradientBucket::route_for(term);
  if (!route) {
    if (is_less_sharded_than_leaf(term)) {
      const ShardTensor whole = term.gradient;
      const OperatorCall call("backward", whole);
      term.gradient = copy_as(whole, term.spec(), whole.dtype());
    }
    return summed_.push_back(std::move(term));
  }
  if (!synchronizes_) return unsummed_.push_back(std::move(term));
  permit_move("backward", term.gradient.spec().layout(), term.spec().layout());
  auto bucket = std::ranges::find(filling_, *route, &GradientBucket::route);
  if (bucket == filling_.end()) bucket = filling_.emplace(bucket, *route);
  bucket->add(std::move(term));
  const bool is_scattered = !route->axes.scattered.empty();
  if (bucket->bytes() >= bucket_bytes_ ||
      (is_scattered && bucket->bytes() >= kScatteredBucketBytes))
    launch(bucket);
}

void LeafGradients::launch(Buckets::iterator bucket) {
  // A bucket holds whole gradients until it is complete, so only one that scatters is in flight.
  bucket->route().axes.scattered.empty() ? advance() : complete_buckets();
  in_flight_.splice(in_flight_.end(), filling_, bucket);
  bucket->start();
}

void LeafGradients::advance() {
  for (GradientBucket& bucket : in_flight_) bucket.advance();
}

void LeafGradients::complete_buckets() {
  while (!std::ranges::all_of(in_flight_, &GradientBucket::is_complete)) advance();
}

void LeafGradients::finish() {
  for (GradientBucket& bucket : filling_) bucket.start();
  in_flight_.splice(in_flight_.end(), filling_);
  complete_buckets();
  taken_.clear();
  for (LeafTerm& term : unsummed_) add_unsummed(*term.slot, std::exchange(term.gradient, {}));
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
