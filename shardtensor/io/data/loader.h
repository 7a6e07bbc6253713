#pragma once

#include "shardtensor/io/data/readers.h"
#include "shardtensor/ops/random.h"

namespace shardtensor {
namespace internal {
class LoaderState;
}  // namespace internal

namespace data {

using Batch = std::vector<Sample>;

struct LoaderOptions {
  /// This is the number of samples in a batch, over all replicas together.
  int64_t batch_size = 1;
  bool shuffle = false;
  /// If this is true, a last batch that is short is left out.
  bool drop_last = false;
  /// The seed and the epoch decide the order, the reader's windows and the transform's generators.
  uint64_t seed = 0;
  /// The members of this mesh each get their share of every batch. It has one axis, as
  /// `mesh["data"]` does. No sample is repeated, so a share may be empty.
  std::optional<DeviceMesh> replicas = {};
  /// This is the number of threads that read.
  int workers = 2;
  /// This is the number of batches to read ahead.
  int prefetch_factor = 2;
  /// Plain `Tensor` fields are put on this device. If it is a GPU, or if the reader has a mesh of
  /// GPUs, fields are read into pinned memory. They are then copied and transformed on side
  /// streams, which the current stream waits for.
  Device device = {};
  /// The transform is called on each sample in order, on the thread that takes the batch. Each
  /// sample gets a generator of its own.
  std::function<Sample(Sample, const Generator&)> transform = {};
};

/// Reads batches ahead of their use. If it has replicas, or its reader has a mesh, every call is
/// collective over the world, and a failure on any rank throws on every rank.
class Loader {
 public:
  explicit Loader(Reader reader, LoaderOptions options = {});
  Loader(Loader&&) noexcept;
  Loader& operator=(Loader&&) noexcept;
  ~Loader();

  /// Returns the number of batches in an epoch.
  int64_t size() const;
  /// Starts the given epoch at its batch `first_batch`. A new loader is at the start of epoch 0.
  void set_epoch(int64_t epoch, int64_t first_batch = 0);
  /// Returns the next batch, or nothing at the end of an epoch. The call after that starts the next
  /// epoch. If a sample cannot be read, this throws, and the next call goes on after that batch.
  std::optional<Batch> next();
  /// Ends the epoch, waits for the threads, and closes the reader.
  void close();

 private:
  std::unique_ptr<internal::LoaderState> state_;
};

/// Stacks one `Tensor` field of all replicas' samples along a new dimension 0, which is sharded
/// over `replicas`. Collective.
ShardTensor stack_field(const Batch& batch, const std::string& field, const DeviceMesh& replicas);

/// Calls `Tensor::record_stream` on every tensor within `value`, or for a sharded tensor on this
/// rank's shard.
void record_stream(const nn::Value& value, Stream stream);

}  // namespace data
}  // namespace shardtensor
