#pragma once

// All ranks of the world make every call here that touches a file, and a failure on any throws on
// all.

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

/// A save that is under way. It is published by `wait`, by assigning another to it, or by its
/// destructor, and each of those is collective and throws if the save failed. It is abandoned only
/// by `abandon`, or by an exception that destroys it.
class [[nodiscard]] PendingSave {
 public:
  PendingSave();
  PendingSave(PendingSave&&) noexcept;
  // NOLINTNEXTLINE(performance-noexcept-move-constructor): it reports the save that it replaces.
  PendingSave& operator=(PendingSave&& other) noexcept(false);
  ~PendingSave() noexcept(false);

  /// Publishes the checkpoint once all ranks have written. Does nothing if none is under way.
  void wait();
  /// Discards the save, and leaves what was at its path. Does nothing if none is under way.
  void abandon();

 private:
  friend class CheckpointWriter;

  std::unique_ptr<internal::BackgroundSave> save_;
};

/// What to save, by name. It keeps handles on tensors, and the values of everything else.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(World world) : world_(std::move(world)) {}

  // Each throws if a name is taken. The parts of a state are named "name.part", and nothing else
  // may be.
  CheckpointWriter& add(const std::string& name, const ShardTensor& tensor);
  /// That of rank 0 counts.
  CheckpointWriter& add(const std::string& name, const Scalar& value);
  CheckpointWriter& add(const std::string& name, const nn::StateDict& state);
  CheckpointWriter& add(const std::string& name, const Generator& generator);

  /// Writes a Zarr v3 group, which replaces only another checkpoint. Whenever the job is killed or
  /// the disk fills, either that one or this is there, whole.
  void save(const std::string& path) const;
  /// Likewise, but returns once it has copied the values, and writes them on a thread. It first
  /// publishes an earlier `start_save` to the same path.
  PendingSave start_save(const std::string& path) const;

 private:
  void check_new(const std::string& name) const;

  World world_;
  std::map<std::string, ShardTensor> tensors_;
  std::map<std::string, Scalar> scalars_;
  std::vector<std::string> state_prefixes_;
};

/// A saved checkpoint, for any number of ranks and any layouts. Whatever is read is checked against
/// its checksums, and never converted.
class CheckpointReader {
 public:
  /// Whether there is anything at `path` but an empty folder. Files such as .DS_Store do not count.
  static bool exists(const World& world, const std::string& path);

  CheckpointReader(const World& world, const std::string& path);

  // These are local.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;
  const Shape& shape(const std::string& name) const;
  DType dtype(const std::string& name) const;
  /// Those that it was saved with.
  Cuts cuts(const std::string& name) const;

  /// With its saved shape and dtype.
  ShardTensor tensor(const std::string& name, const DeviceMesh& mesh,
                     std::vector<Placement> placements, const Cuts& cuts = {}) const;
  /// Throws if `T` cannot hold it.
  template <typename T>
  T scalar(const std::string& name) const {
    return stored_scalar(name).to<T>("CheckpointReader::scalar");
  }

  // Each reads all that it needs before it changes anything. Shapes and dtypes have to be the saved
  // ones.
  void restore(const std::string& name, const ShardTensor& tensor) const;
  void restore(const std::string& name, const nn::Module& module) const;
  void restore(const std::string& name, nn::Optimizer& optimizer) const;
  void restore(const std::string& name, const Generator& generator) const;

  /// New tensors that are laid out as those of `like`, which has the saved state's names.
  nn::StateDict state(const std::string& name, const nn::StateDict& like) const;

 private:
  Scalar stored_scalar(const std::string& name) const;

  std::shared_ptr<const internal::OpenCheckpoint> open_;
};

}  // namespace shardtensor
