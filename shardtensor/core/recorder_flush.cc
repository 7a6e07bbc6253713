// These methods of `Recorder` run what it has recorded.

#include <algorithm>
#include <atomic>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/pointer_writes.h"
#include "shardtensor/core/recipe.h"
#include "shardtensor/core/recorder.h"
#include "shardtensor/fusion/run_graph.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor::internal {
namespace {

// Tensors may pass between threads, so no two recordings in the process have the same number.
uint64_t next_recording_number() {
  static std::atomic<uint64_t> count = 0;
  return count.fetch_add(1, std::memory_order_relaxed) + 1;
}

// This stands in for the results of a flush that failed, and throws its error again.
class FailedProducer final : public Producer {
 public:
  explicit FailedProducer(std::exception_ptr failure) : failure_(std::move(failure)) {}

  void produce(const Storage& /*storage*/) override { std::rethrow_exception(failure_); }

 private:
  std::exception_ptr failure_;
};

// A thread keeps one idle recorder, so that a steady step does not grow its lists again.
std::unique_ptr<Recorder>& idle_recorder() {
  thread_local std::unique_ptr<Recorder> recorder;
  return recorder;
}

}  // namespace

void Recorder::check_pointer_writes() const {
  for (const Input& input : inputs_) {
    if (!input.checksum || hash_elements(input.shard, checks_all_elements_) == *input.checksum)
      continue;
    mesh_->state().reject(
        {ErrorCode::kInvalidArgument,
         absl::StrFormat("compile: the function changed %s through a pointer from before the call, "
                         "while operators that read it had yet to run; call data() on its local() "
                         "again inside the function, before the write",
                         to_string(input.spec))});
  }
}

void Recorder::mark_shared_stores() {
  for (const Input& input : inputs_) {
    if (input.stores.empty()) continue;
    const auto shares_memory = [&](const Input& other) {
      const Storage& storage = other.shard.storage();
      return &other != &input && (&storage == &input.shard.storage() ||
                                  (storage.is_exposed() && input.shard.storage().is_exposed() &&
                                   may_overlap(other.shard.region(), input.shard.region())));
    };
    const bool is_shared = input.stores.size() > 1 || std::ranges::any_of(inputs_, shares_memory);
    for (const ExpressionId id : input.stores) {
      graph_.store_of(id).input = input.in_memory;
      graph_.store_of(id).is_shared = is_shared;
    }
  }
}

void Recorder::copy_overwritten_inputs(std::span<const ExpressionId> saved) {
  const std::vector<bool> is_needed = graph_.needed_by(saved);
  for (const Input& input : inputs_) {
    if (input.in_memory == kRefused || !is_needed[input.in_memory]) continue;
    const auto overwrites = [&](const Input& other) {
      const Storage& storage = other.shard.storage();
      return !other.stores.empty() && (&storage == &input.shard.storage() || storage.is_exposed());
    };
    Tensor& tensor = graph_.tensor_of(input.in_memory);
    if (std::ranges::any_of(inputs_, overwrites)) tensor = tensor.clone();
  }
}

void Recorder::run_recorded() {
  Request request;
  for (const Input& input : inputs_) {
    if (!input.stores.empty()) input.shard.storage().set_producer(nullptr);
  }
  check_pointer_writes();
  absl::InlinedVector<Tensor, 4> shards;
  std::vector<std::shared_ptr<const Storage>> saved;
  for (const Result& result : results_) {
    if (result.storage.expired()) continue;
    const bool is_wanted = result.is_demanded || Storage::is_in_use(result.storage);
    std::shared_ptr<const Storage> storage = result.storage.lock();
    (is_wanted ? request.results : request.for_later).push_back(result.value);
    if (!is_wanted) {
      saved.push_back(std::move(storage));
      continue;
    }
    storage->allocate();
    shards.push_back(Tensor::filling(std::const_pointer_cast<Storage>(std::move(storage)),
                                     graph_[result.value].dtype,
                                     graph_.spec_of(result.value).local_box().shape));
  }
  for (const Input& input : inputs_)
    request.results.insert(request.results.end(), input.stores.begin(), input.stores.end());
  mark_shared_stores();
  const std::vector<ExpressionId> for_later = request.for_later;
  if (!saved.empty()) copy_overwritten_inputs(for_later);

  run_graph(graph_, std::move(request), shards);

  if (saved.empty()) return;
  const auto recipe = std::make_shared<Recipe>(std::exchange(graph_, {}), for_later);
  for (size_t index = 0; index < saved.size(); ++index)
    saved[index]->keep_producer(recipe, for_later[index]);
}

void Recorder::fail_results(const std::exception_ptr& failure) {
  failure_ = failure;
  const auto producer = std::make_shared<FailedProducer>(failure);
  for (const Result& result : results_) {
    if (const auto storage = result.storage.lock()) storage->keep_producer(producer, /*index=*/-1);
  }
}

void Recorder::reset() {
  graph_.clear();
  results_.clear();
  inputs_.clear();
  imports_.clear();
  mesh_.reset();
  recording_ = next_recording_number();
  first_unowned_ = 0;
  shard_layout_ = 0;
  must_flush_ = false;
}

void Recorder::flush() {
  if (!mesh_) return;
  if (graph_.size() == 0) return reset();
  ThreadContext& context = thread_context;
  const ScopedValue<DeferredWork*> no_hooks(context.deferred_work, nullptr);
  const ScopedValue<Recorder*> no_recorder(context.recorder, nullptr);
  const ScopedValue may_communicate(context.is_communication_forbidden, false);
  const DeviceMesh mesh = *mesh_;
  context.kernel_cores = mesh.world().state().cores();
  try {
    const MeshCall call(mesh.state(), "compile", mesh);
    run_recorded();
  } catch (...) {
    fail_results(std::current_exception());
    reset();
    throw;
  }
  reset();
}

void Recorder::finish() {
  flush();
  for (const auto& [group, signature] : notes_) group->note(signature);
  // Writes were lost, even if the function has caught the error.
  if (failure_) std::rethrow_exception(failure_);
}

RecordingScope::RecordingScope(Mode mode) {
  ThreadContext& context = thread_context;
  if (context.deferred_work == nullptr) {
    owned_ = idle_recorder() != nullptr ? std::move(idle_recorder()) : std::make_unique<Recorder>();
    owned_->call_ = owned_->recording_ = next_recording_number();
    context.deferred_work = owned_.get();
  }
  recorder_ = static_cast<Recorder*>(context.deferred_work);
  if (mode != kKeepMode) context.recorder = mode == kRecord ? recorder_ : nullptr;
}

RecordingScope::~RecordingScope() {
  thread_context.recorder = recorder_before_;
  if (owned_ == nullptr) return;
  thread_context.deferred_work = nullptr;
  owned_->exposed_.clear();
  owned_->notes_.clear();
  owned_->failure_ = nullptr;
  owned_->checks_all_elements_ = false;
  idle_recorder() = std::move(owned_);
}

void RecordingScope::run(absl::FunctionRef<void()> body) const {
  if (recorder_before_ != nullptr) return body();
  const auto finish = [&] { owned_ != nullptr ? recorder_->finish() : recorder_->flush(); };
  try {
    body();
  } catch (...) {
    // The operators before the error have to take effect, but it is that error which is reported.
    error_from(finish);
    throw;
  }
  finish();
}

void flush_recorded() {
  if (DeferredWork* work = thread_context.deferred_work) static_cast<Recorder*>(work)->flush();
}

}  // namespace shardtensor::internal
