#include "shardtensor/io/checkpoint/background_save.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "shardtensor/base/util/affinity.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/io/errors.h"

namespace shardtensor {
namespace internal {
namespace {

struct PendingSaveList {
  std::mutex mutex;
  // The saves are in the order in which they began, which is the same on all ranks.
  std::vector<BackgroundSave*> saves;
};

// The list is never destroyed, since a static `PendingSave` may need it at exit.
PendingSaveList& pending_saves() {
  static auto& instance = *new PendingSaveList;
  return instance;
}

// Returns the same text for all spellings of a path that has no links.
std::string normalized_path(const std::string& path) {
  std::error_code ignored;
  return (std::filesystem::absolute(path, ignored) / "").lexically_normal();
}

BackgroundSave* find_pending_save(absl::FunctionRef<bool(const BackgroundSave*)> matches) {
  PendingSaveList& list = pending_saves();
  const std::lock_guard lock(list.mutex);
  const auto found = std::ranges::find_if(list.saves, matches);
  return found != list.saves.end() ? *found : nullptr;
}

}  // namespace

BackgroundSave::BackgroundSave(std::unique_ptr<CheckpointWrite> write, Snapshot snapshot)
    : normalized_path_(normalized_path(write->path)), write_(std::move(write)) {
  start_unbound_threads([&] {
    writing_ =
        std::async(std::launch::async, [to = write_.get(), all = std::move(snapshot)]() mutable {
          for (auto& [name, chunks] : all) to->write(name, std::exchange(chunks, {}));
          to->finish_writing();
        });
  });
  // This handler is registered after the world's own, and so runs before MPI is finalised.
  [[maybe_unused]] static const int kRegistered = std::atexit(publish_at_exit);
  const std::lock_guard lock(pending_saves().mutex);
  pending_saves().saves.push_back(this);
}

BackgroundSave::~BackgroundSave() { unregister(); }

void BackgroundSave::unregister() {
  const std::lock_guard lock(pending_saves().mutex);
  std::erase(pending_saves().saves, this);
}

std::unique_ptr<CheckpointWrite> BackgroundSave::finish(const char* outcome) {
  unregister();
  std::unique_ptr<CheckpointWrite> write = std::move(write_);
  writing_.get();
  write->ranks.require_same(absl::StrFormat("%s %s", write->path, outcome));
  return write;
}

void BackgroundSave::publish() {
  if (write_ != nullptr) finish("to publish")->publish();
}

void BackgroundSave::abandon() {
  if (write_ != nullptr) finish("to abandon");
}

void BackgroundSave::publish_earlier(const World& world, const std::string& path) {
  BackgroundSave* earlier = find_pending_save([&](const BackgroundSave* save) {
    return &save->write_->world.state() == &world.state() &&
           save->normalized_path_ == normalized_path(path);
  });
  if (earlier != nullptr) earlier->publish();
}

// Nothing can catch an error here, so it is printed, and the process fails.
void BackgroundSave::publish_at_exit() {
  const std::optional<Error> error = error_from([] {
    const auto is_own = [](const BackgroundSave* save) { return !save->is_inherited(); };
    while (BackgroundSave* save = find_pending_save(is_own)) {
      if (save->thread_ != std::this_thread::get_id())
        fail_io(
            "start_save: the program exits while another thread's save is under way; wait "
            "for that save first");
      save->publish();
    }
  });
  if (!error) return;
  absl::FPrintF(stderr, "%s\n", error->what());
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace internal

PendingSave::PendingSave() = default;
PendingSave::PendingSave(PendingSave&&) noexcept = default;

// NOLINTNEXTLINE(performance-noexcept-move-constructor): it reports the save that it replaces.
PendingSave& PendingSave::operator=(PendingSave&& other) noexcept(false) {
  // The new save is taken first, so that it is still under way if the earlier one throws.
  PendingSave earlier;
  earlier.save_ = std::exchange(save_, std::move(other.save_));
  earlier.wait();
  return *this;
}

PendingSave::~PendingSave() noexcept(false) {
  if (save_ == nullptr) return;
  if (save_->is_inherited()) {
    [[maybe_unused]] const internal::BackgroundSave* const parents = save_.release();
  } else if (!save_->is_unwinding()) {
    wait();
  }
}

void PendingSave::wait() {
  if (save_ != nullptr) std::exchange(save_, nullptr)->publish();
}

void PendingSave::abandon() {
  if (save_ != nullptr) std::exchange(save_, nullptr)->abandon();
}

}  // namespace shardtensor
