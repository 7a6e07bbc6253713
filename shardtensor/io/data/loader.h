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
  /// Over all replicas.
  int64_t batch_size = 1;
  bool shuffle = false;
  /// Whether to leave out a last batch that is short.
  bool drop_last = false;
  /// With the epoch, it decides the order, the reader's windows and the transform's generators.
  uint64_t seed = 0;
  /// A mesh of one axis, such as `mesh["data"]`, whose members each get their piece of every batch.
  /// No sample is repeated, so a piece may be empty.
  std::optional<DeviceMesh> replicas = {};
  /// Threads that read.
  int workers = 2;
  /// The batches to read ahead.
  int prefetch_factor = 2;
  /// Where `Tensor`s go. For a GPU, or a reader's mesh of GPUs, they are read into pinned memory,
  /// and copied and transformed on side streams, which the current stream then waits for.
  Device device = {};
  /// Called in order, on the thread that takes the batch, with a generator of that sample's own.
  std::function<Sample(Sample, const Generator&)> transform = {};
};

/// Reads batches ahead of their use. With replicas, or a reader that has a mesh, all ranks of the
/// world make every call, and a failure on any throws on all.
class Loader {
 public:
  explicit Loader(Reader reader, LoaderOptions options = {});
  Loader(Loader&&) noexcept;
  Loader& operator=(Loader&&) noexcept;
  ~Loader();

  /// The batches of an epoch.
  int64_t size() const;
  /// Starts that epoch, from its batch `first_batch`. A new loader is at the start of epoch 0.
  void set_epoch(int64_t epoch, int64_t first_batch = 0);
  /// Gives nothing at the end of an epoch, and the call after that starts the next epoch. If a
  /// sample cannot be read, it throws, and the next call goes on after that batch.
  std::optional<Batch> next();
  /// Ends the epoch, waits for the threads, and closes the reader.
  void close();

 private:
  std::unique_ptr<internal::LoaderState> state_;
};

/// One `Tensor` field of all replicas' samples, along a new dimension 0, which `replicas` shards.
/// Collective.
ShardTensor stack_field(const Batch& batch, const std::string& field, const DeviceMesh& replicas);

/// `Tensor::record_stream` on every tensor within `value`, or on this rank's part of it.
void record_stream(const nn::Value& value, Stream stream);

}  // namespace data
}  // namespace shardtensor
