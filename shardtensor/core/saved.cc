#include "shardtensor/core/saved.h"

#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/pointer_writes.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

struct Saved::Dropped {
  ShardTensor fetched(const char* name) const {
    Tensor whole = origin.source->fetch(origin.index, name);
    if (origin.convert) whole = origin.convert(whole);
    return with_lineage(wrap(spec, part.view_of(whole)), lineage);
  }

  SavedOrigin origin;
  ShardSpec spec;
  uint64_t lineage;
  PlaceInStorage part;
};

ShardTensor as_conversion_of(const ShardTensor& original, ShardTensor converted) {
  SavedSourceFinder* finder = thread_context.saved_source_finder;
  if (finder != nullptr && thread_context.evaluator == nullptr &&
      converted.spec() == original.spec())
    finder->note_conversion(original, converted);
  return converted;
}

void Saved::keep(const ShardTensor& tensor) {
  keep_later(nullptr);
  checksum_ = std::nullopt;
  SavedSourceFinder* finder = thread_context.saved_source_finder;
  if (SavedOrigin origin = finder != nullptr ? finder->origin_of(tensor) : SavedOrigin();
      origin.source != nullptr) {
    dropped_ = std::make_shared<const Dropped>(
        Dropped{std::move(origin), tensor.spec(), lineage_of(tensor),
                PlaceInStorage(tensor.shared_state()->local)});
    return;
  }
  value_ = detached(tensor);
  const TensorState& state = value_.state("backward");
  const Storage& storage = state.storage();
  version_ = storage.version();
  const auto uses = [&](const Tensor& part) {
    return part.defined() && &part.storage() == &storage;
  };
  watch(&storage, int{uses(state.local)} + int{uses(state.padded)} + int{state.shared != nullptr});
  if (!storage.is_exposed()) return;
  // The operators of a compiled call share one copy, where each would take two checksums.
  const LazyEvaluator* evaluator = thread_context.evaluator;
  if (evaluator != nullptr && state.local.device().is_cpu() && !is_cheap_to_copy(state.local))
    return keep_copy(snapshot_of(state.local, evaluator->generation()));
  on_exposure();
}

void Saved::keep_later(std::function<void()> recompute) {
  watch(nullptr, 0);
  value_ = {};
  dropped_ = nullptr;
  recompute_ = std::move(recompute);
}

std::shared_ptr<SavedSource> Saved::source() const {
  return dropped_ != nullptr ? dropped_->origin.source : nullptr;
}

void Saved::on_exposure() {
  const TensorState& state = value_.state("backward");
  if (state.local.device().is_cpu()) {
    checksum_ = checksum("backward", state.local.region());
  } else if (state.storage().version() == version_) {
    // Comparing checksums would wait for the GPU, and copying does not.
    keep_copy(state.local.clone());
  }
}

void Saved::keep_copy(Tensor shard) {
  const TensorState& state = value_.state("backward");
  TensorState copy(state.spec, std::move(shard));
  copy.holders = state.holders;
  copy.lineage.reset(state.lineage.value());
  watch(nullptr, 0);
  value_ = ShardTensor(std::make_shared<TensorState>(std::move(copy)));
  version_ = value_.local().storage().version();
}

ShardTensor Saved::get(const char* name) {
  // Running the function resets it, so a copy runs.
  if (const std::function<void()> run = recompute_) run();
  if (dropped_ != nullptr) return dropped_->fetched(name);
  const TensorState& state = value_.state("backward");
  const bool was_written = state.storage().version() != version_;
  if (was_written || (checksum_ && checksum("backward", state.local.region()) != *checksum_)) {
    // A write to a local part may have been this rank's alone.
    state.mesh().reject(
        {ErrorCode::kInvalidArgument,
         absl::StrFormat(
             "backward: the gradient of %s needs %s, which has been overwritten since%s", name,
             to_string(value_),
             was_written ? "; write to a clone() of it instead"
                         : " through a pointer; pass a clone() of memory that is "
                           "refilled before backward")});
  }
  return value_;
}

}  // namespace shardtensor::internal
