#include "shardtensor/io/checkpoint/background_save.h"

#include <filesystem>

#include "shardtensor/io/checkpoint.h"
#include "shardtensor/io/errors.h"

namespace shardtensor {
namespace internal {
namespace {

// Returns the same text for all spellings of a path that has no links.
std::string normalized_path(const std::string& path) {
  std::error_code ignored;
  return (std::filesystem::absolute(path, ignored) / "").lexically_normal();
}

}  // namespace

BackgroundSave::BackgroundSave(std::unique_ptr<CheckpointWrite> write, Snapshot snapshot)
    : BackgroundWork("start_save"),
      normalized_path_(normalized_path(write->path)),
      write_(std::move(write)) {
  writing_ = start([to = write_.get(), all = std::move(snapshot)]() mutable {
    for (auto& [name, chunks] : all) to->write(name, std::exchange(chunks, {}));
    to->finish_writing();
  });
}

BackgroundSave::~BackgroundSave() { mark_finished(); }

std::unique_ptr<CheckpointWrite> BackgroundSave::take_written(const char* outcome) {
  mark_finished();
  std::unique_ptr<CheckpointWrite> write = std::move(write_);
  writing_.get();
  write->ranks.require_same(absl::StrFormat("%s %s", write->path, outcome));
  return write;
}

void BackgroundSave::finish() {
  if (write_ != nullptr) take_written("to publish")->publish();
}

void BackgroundSave::abandon() {
  if (write_ != nullptr) take_written("to abandon");
}

void BackgroundSave::publish_earlier(const World& world, const std::string& path) {
  BackgroundWork* earlier = find([&](const BackgroundWork* work) {
    const auto* save = dynamic_cast<const BackgroundSave*>(work);
    return save != nullptr && &save->write_->world.state() == &world.state() &&
           save->normalized_path_ == normalized_path(path);
  });
  if (earlier != nullptr) earlier->finish();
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
  if (save_ != nullptr) std::exchange(save_, nullptr)->finish();
}

void PendingSave::abandon() {
  if (save_ != nullptr) std::exchange(save_, nullptr)->abandon();
}

}  // namespace shardtensor
