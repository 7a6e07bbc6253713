#pragma once

// Every call here that touches a file is collective: all ranks of the world make it, and a failure
// on any rank throws on every rank.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardtensor/nn/optimizers.h"
#include "shardtensor/ops/random.h"

namespace shardtensor {
namespace internal {
class BackgroundSave;
struct OpenCheckpoint;
}  // namespace internal

/// A handle on a save that is under way. The checkpoint is published, which makes it appear at its
/// path, by `wait`, by assigning another handle to this one, or by the destructor. Each of those is
/// collective, and throws if the save failed. The save is abandoned only by `abandon`, or by an
/// exception that destroys the handle.
class [[nodiscard]] PendingSave {
 public:
  PendingSave();
  PendingSave(PendingSave&&) noexcept;
  // NOLINTNEXTLINE(performance-noexcept-move-constructor): it reports the save that it replaces.
  PendingSave& operator=(PendingSave&& other) noexcept(false);
  ~PendingSave() noexcept(false);

  /// Publishes the checkpoint once all ranks have written their parts. It does nothing if no save
  /// is under way.
  void wait();
  /// Discards the save, and leaves what was at its path. It does nothing if no save is under way.
  void abandon();

 private:
  friend class CheckpointWriter;

  std::unique_ptr<internal::BackgroundSave> save_;
};

/// Collects named values and saves them as a checkpoint. It keeps handles on tensors, so it saves
/// their values as they are when the save starts. It copies everything else at once.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(World world) : world_(std::move(world)) {}

  // Each `add` throws if the name is taken. The parts of a state are named "name.part", and no
  // other entry may have a name of that form.
  CheckpointWriter& add(const std::string& name, const ShardTensor& tensor);
  /// The value that rank 0 passes is the one that is saved.
  CheckpointWriter& add(const std::string& name, const Scalar& value);
  CheckpointWriter& add(const std::string& name, const nn::StateDict& state);
  CheckpointWriter& add(const std::string& name, const Generator& generator);

  /// Writes a Zarr v3 group, which replaces nothing but another checkpoint. If the job is killed or
  /// the disk fills at any moment, either the old checkpoint or the new one is there, whole.
  void save(const std::string& path) const;
  /// Saves as `save` does, but returns once it has copied the values, and writes them on a thread.
  /// If an earlier `start_save` to the same path is under way, that one is published first.
  PendingSave start_save(const std::string& path) const;

 private:
  void check_new(const std::string& name) const;

  World world_;
  std::map<std::string, ShardTensor> tensors_;
  std::map<std::string, Scalar> scalars_;
  std::vector<std::string> state_prefixes_;
};

/// Reads a checkpoint on any number of ranks and into any layouts. Whatever is read is checked
/// against its checksums, and is never converted to another dtype.
class CheckpointReader {
 public:
  /// Returns whether there is anything at `path` other than an empty folder. Files such as
  /// .DS_Store do not count.
  static bool exists(const World& world, const std::string& path);

  CheckpointReader(const World& world, const std::string& path);

  // These five functions do not communicate.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;
  const Shape& shape(const std::string& name) const;
  DType dtype(const std::string& name) const;
  /// Returns the cuts that the tensor had when it was saved.
  Cuts cuts(const std::string& name) const;

  /// Reads a tensor, which gets its saved shape and dtype.
  ShardTensor tensor(const std::string& name, const DeviceMesh& mesh,
                     std::vector<Placement> placements, const Cuts& cuts = {}) const;
  /// Reads a number, and throws if `T` cannot hold it.
  template <typename T>
  T scalar(const std::string& name) const {
    return stored_scalar(name).to<T>("CheckpointReader::scalar");
  }

  // Each `restore` reads all that it needs before it changes anything. The shapes and dtypes of its
  // target have to be the saved ones.
  void restore(const std::string& name, const ShardTensor& tensor) const;
  void restore(const std::string& name, const nn::Module& module) const;
  void restore(const std::string& name, nn::Optimizer& optimizer) const;
  void restore(const std::string& name, const Generator& generator) const;

  /// Reads a saved state into new tensors that are laid out as those of `like` are. `like` has to
  /// have the same names as the saved state, but an optimiser's master weights are left out if none
  /// were saved.
  nn::StateDict state(const std::string& name, const nn::StateDict& like) const;

 private:
  Scalar stored_scalar(const std::string& name) const;

  std::shared_ptr<const internal::OpenCheckpoint> open_;
};

}  // namespace shardtensor
