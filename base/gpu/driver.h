#pragma once

// The line between the core and libshardtensor_cuda.so, which alone links CUDA and NCCL. That
// library uses nothing of the core but headers.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/stream.h"

struct CUevent_st;  // NOLINT(readability-identifier-naming)
struct ncclComm;    // NOLINT(readability-identifier-naming)

namespace shardtensor::internal {
class Algebra;
struct Convolution;
struct Jobs;
struct Transforms;
}  // namespace shardtensor::internal

namespace shardtensor::internal::cuda {

struct Table;
struct KernelArgs;
enum class Kernel : uint8_t;

/// NCCL. Its communicators do not block: after any call on one, `is_ready` has to say yes before
/// the next, and before its work can be taken to be on the stream.
class Nccl {
 public:
  using Id = std::array<char, 128>;

  struct Message {
    int peer;  ///< Its place in the communicator.
    bool is_send;
    std::byte* data;
    int64_t bytes;
  };

  struct Collective {
    enum class Kind : uint8_t { kBroadcast, kAllReduce, kReduceScatter, kAllGather };

    Kind kind;
    const std::byte* input;
    std::byte* output;
    int64_t count;  ///< Of one rank's block.
    DType dtype = DType::kUInt8;
    ReduceOp op = ReduceOp::kSum;
    int root = 0;
  };

  virtual Id make_id() = 0;
  virtual ncclComm* join(Device device, const Id& id, int size, int place) = 0;
  /// Throws `kTransport` if the communicator has failed.
  virtual bool is_ready(ncclComm* communicator) = 0;
  /// As one group.
  virtual void exchange(ncclComm* communicator, std::span<const Message> messages,
                        Stream stream) = 0;
  virtual void run(ncclComm* communicator, const Collective& collective, Stream stream) = 0;
  virtual void finalize(ncclComm* communicator, Device device) = 0;
  /// Frees a finalised communicator or, with `aborts`, stops and frees any.
  virtual void destroy(ncclComm* communicator, Device device, bool aborts) = 0;

 protected:
  ~Nccl() = default;
};

/// The CUDA runtime and our kernels. Thread-safe. Failures throw `kDevice`.
class Driver {
 public:
  /// Throws `kUnavailable`, saying why, if there is none.
  virtual int device_count() = 0;
  virtual std::string versions() = 0;
  virtual std::string describe(Device device) = 0;
  /// Whose memory this is. Pinned memory is the CPU's.
  virtual Device device_of(const void* pointer) = 0;
  /// Runs `fn` with `device` as the thread's current one.
  virtual void on_device(Device device, const std::function<void()>& fn) = 0;

  /// From the device's pool, in stream order. Null if there is not enough.
  virtual std::byte* allocate(int64_t bytes, Stream stream) = 0;
  virtual void free(std::byte* data, Stream stream) = 0;
  virtual void trim_pools() = 0;
  /// Null if there is not enough. `device` is the one whose context may be started for it.
  virtual std::byte* allocate_pinned(int64_t bytes, Device device) = 0;
  virtual void free_pinned(std::byte* data, Device device) = 0;

  /// One that does not wait for the default stream, and goes before others.
  virtual Stream create_stream(Device device) = 0;
  virtual void destroy_stream(Stream stream) = 0;
  /// A new event, which happens once `stream` has done its work so far.
  virtual CUevent_st* record(Stream stream) = 0;
  virtual bool has_happened(CUevent_st* event, Device device) = 0;
  virtual void hold_until(Stream stream, CUevent_st* event) = 0;
  virtual void destroy_event(CUevent_st* event, Device device) = 0;

  /// Between the stream's device and itself or pinned memory.
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) = 0;
  virtual void launch(Kernel kernel, const Table& table, uint32_t blocks, Stream stream) = 0;
  virtual void launch(const KernelArgs& work, uint32_t blocks, Stream stream) = 0;
  virtual void launch(const Jobs& jobs, uint32_t blocks, Stream stream) = 0;

  /// cuBLAS, cuSOLVER, cuFFT and cuDNN, which are loaded when first used.
  virtual Algebra& algebra() = 0;
  virtual void transform(const Transforms& transforms, Stream stream) = 0;
  /// False, with nothing done, if there is no cuDNN or it has no algorithm for this.
  virtual bool convolve(const Convolution& convolution, Stream stream) = 0;

  virtual Nccl& nccl() = 0;

 protected:
  ~Driver() = default;
};

/// Loads the library at the first call. Throws `kUnavailable`, saying why, if it cannot.
Driver& driver();
/// Null until then.
Driver* loaded_driver();

/// Throws `kUnavailable` in the name of `operation`, saying why, unless this GPU can be used.
void require_device(const char* operation, Device device);

}  // namespace shardtensor::internal::cuda

/// The library's one export. Null unless it is of the release `version`.
extern "C" __attribute__((visibility("default"))) shardtensor::internal::cuda::Driver*
shardtensor_cuda_driver(const char* version);
