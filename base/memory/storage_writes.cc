// These methods of `Storage` keep a write from being lost or from going unnoticed.

#include <mutex>
#include <utility>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

// One mutex guards every storage's readers, since ranks that are threads may share a plain tensor.
// It is recursive because a reader that is told of an exposure may stop watching.
std::recursive_mutex& readers_mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

}  // namespace

void DeferredReader::watch(const Storage* storage, int references) {
  if (storage == nullptr && storage_ == nullptr) return;
  const std::lock_guard lock(readers_mutex());
  if (storage_ != nullptr) {
    (previous_ != nullptr ? previous_->next_ : storage_->readers_) = next_;
    if (next_ != nullptr) next_->previous_ = previous_;
    storage_->readers_references_ -= references_;
  }
  storage_ = storage;
  references_ = references;
  if (storage == nullptr) return;
  previous_ = nullptr;
  next_ = std::exchange(storage->readers_, this);
  if (next_ != nullptr) next_->previous_ = this;
  storage->readers_references_ += references;
}

void Storage::expose() const {
  if (DeferredWork* work = thread_context.deferred_work) work->before_exposure(*this);
  if (is_exposed() || is_exposed_.exchange(true)) return;
  const std::lock_guard lock(readers_mutex());
  for (DeferredReader* next = readers_; next != nullptr;)
    std::exchange(next, next->next_)->on_exposure();
}

bool Storage::is_in_use(const std::weak_ptr<const Storage>& storage) {
  const std::shared_ptr<const Storage> held = storage.lock();
  const std::lock_guard lock(readers_mutex());
  return held != nullptr && held.use_count() - 1 > held->readers_references_;
}

void Storage::mark_as_copy(const char* operation,
                           const std::shared_ptr<const Storage>& source) const {
  auto mark = std::make_unique<CopyMark>(CopyMark{operation, source, {}});
  if (const CopyMark* earlier = source->copy_mark_.get())
    mark->first_source = is_in_use(earlier->first_source) ? earlier->first_source : earlier->source;
  copy_mark_ = std::move(mark);
}

bool Storage::refuses_writes() const {
  return copy_mark_ != nullptr &&
         (is_in_use(copy_mark_->source) || is_in_use(copy_mark_->first_source));
}

void Storage::finish_before_writing(std::function<void()> finish) const {
  if (const std::function<void()> earlier = std::exchange(finish_transfer_, std::move(finish)))
    earlier();
}

void Storage::prepare_write(const char* operation) const {
  if (refuses_writes()) {
    fail_argument(
        "%s: the target is a copy that %s made, and not a view as in NumPy, so this write would "
        "not reach its source, which is still in use; to change the source, write to a slice of "
        "it, and to change only the copy, write to its clone()",
        operation, copy_mark_->operation);
  }
  clear_copy_mark();
  finish_before_writing(nullptr);
  tell_readers_of_write();
}

void Storage::begin_ghost_write() const {
  if (DeferredWork* work = thread_context.deferred_work) work->before_write(*this);
  tell_readers_of_write();
}

void Storage::tell_readers_of_write() const {
  if (readers_references_ == 0) return;
  const std::lock_guard lock(readers_mutex());
  for (DeferredReader* next = readers_; next != nullptr;)
    std::exchange(next, next->next_)->on_write();
}

}  // namespace shardtensor::internal
