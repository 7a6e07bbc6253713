// This file fakes the calls of the CUDA runtime that the library makes.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "shardtensor/kernels/cuda/kernels.h"
#include "shardtensor/kernels/portable/thread_bodies.h"
#include "tests/fake_cuda/machine.h"

using shardtensor::test::Call;
using shardtensor::test::chosen_device;
using shardtensor::test::Machine;
using shardtensor::test::machine;
using shardtensor::test::Queue;
using shardtensor::test::QueuePosition;

struct CUevent_st : QueuePosition {};  // NOLINT(readability-identifier-naming)
struct CUstream_st {};                 // NOLINT(readability-identifier-naming)
struct CUmemPoolHandle_st {            // NOLINT(readability-identifier-naming)
  int device;
};

namespace shardtensor::internal::cuda {
namespace {

constexpr size_t kCapacity = size_t{4} << 30;

// Fresh memory is filled with a pattern, so that a mistaken read sees no plausible number.
std::byte* allocate(size_t bytes, int device) {
  if (bytes > kCapacity) return nullptr;
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes) != 0) return nullptr;
  std::memset(data, 0xcd, bytes);
  machine().allocations[static_cast<std::byte*>(data)] = {bytes, device,
                                                          device == Machine::kPinned};
  return static_cast<std::byte*>(data);
}

void release(void* data) {
  machine().require(machine().allocations.erase(static_cast<std::byte*>(data)) == 1,
                    "a double free");
  std::free(data);
}

bool may_run(const TaskTable& table, int device) {
  const auto may_touch = [&](const void* data, size_t alignment) {
    machine().require(reinterpret_cast<uintptr_t>(data) % alignment == 0, "a misaligned access");
    return data == nullptr || machine().may_touch(data, 1, device, "a kernel");
  };
  if (!may_touch(table.more_tasks, alignof(Task))) return false;
  const Task* tasks = table.more_tasks != nullptr ? table.more_tasks : table.tasks;
  return std::all_of(tasks, tasks + table.task_count, [&](const Task& task) {
    const size_t alignment = std::max<size_t>(task.unit, 1);
    return may_touch(task.to, alignment) && (task.terms == 0 || may_touch(task.from, alignment));
  });
}

// This overload takes `StridedArgs` and `CompactArgs`.
template <typename Args>
bool may_run(const Args& args, int device) {
  return std::ranges::all_of(args.data, [&](const void* data) {
    return data == nullptr || machine().may_touch(data, 1, device, "a kernel");
  });
}

// The fake's entry of a kernel is a function that turns a launch into a step of a stream.
using Entry = std::function<bool()>(const void* args, uint32_t blocks, uint32_t threads,
                                    int device);

// Threads run backwards, in case a kernel counts on an order.
template <Kernel kKernel>
std::function<bool()> step_of(const void* args, uint32_t blocks, uint32_t threads, int device) {
  return [=, copy = *static_cast<const KernelArgs<kKernel>*>(args)] {
    for (uint32_t block = may_run(copy, device) ? blocks : 0; block-- > 0;) {
      for (uint32_t thread = threads; thread-- > 0;) run_thread<kKernel>(copy, block, thread);
    }
    return true;
  };
}

int get_current_context(void** context) {
  *context = chosen_device() ? &machine() : nullptr;
  return 0;
}

}  // namespace

const void* entry_of(Kernel kernel) {
  return dispatch_kernel(kernel, [](auto chosen) {
    return reinterpret_cast<const void*>(&step_of<decltype(chosen)::value>);
  });
}

}  // namespace shardtensor::internal::cuda

namespace cuda = shardtensor::internal::cuda;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error of the fake"; }

cudaError_t cudaDriverGetVersion(int* version) {
  const Call call;
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** entry, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  Call()->require(std::string_view(symbol) == "cuCtxGetCurrent", "an unknown driver call");
  *entry = reinterpret_cast<void*>(&cuda::get_current_context);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Call call;
  *count = Machine::kGpus;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  const Call call;
  std::strcpy(properties->name, "a fake GPU");
  properties->totalGlobalMem = cuda::kCapacity;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  const Call call;
  *device = chosen_device().value_or(0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const Call call;
  if (device < 0 || device >= Machine::kGpus) return cudaErrorInvalidDevice;
  chosen_device() = device;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Call call;
  const Machine::Allocation* allocation = call->allocation_at(pointer, 1);
  attributes->type = allocation == nullptr                    ? cudaMemoryTypeUnregistered
                     : allocation->device == Machine::kPinned ? cudaMemoryTypeHost
                                                              : cudaMemoryTypeDevice;
  attributes->device = allocation != nullptr ? allocation->device : 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  const Call call;
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*name*/,
                                    void* /*value*/) {
  const Call call;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, size_t /*bytes*/) {
  const Call call;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  const Call call;
  std::byte* data = cuda::allocate(bytes, pool->device);
  if (data == nullptr) return cudaErrorMemoryAllocation;
  Machine::enqueue(call->queue_of(stream, "cudaMallocFromPoolAsync"),
                   [data] { return machine().allocations.at(data).is_usable = true; });
  *pointer = data;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  const Call call;
  Machine::enqueue(call->queue_of(stream, "cudaFreeAsync"), [pointer] {
    cuda::release(pointer);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  const Call call;
  *pointer = cuda::allocate(bytes, Machine::kPinned);
  return *pointer != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* pointer) {
  const Call call;
  cuda::release(pointer);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  const Call call;
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  const Call call;
  call->require(flags == cudaStreamNonBlocking, "the fake has no blocking streams");
  *stream = new CUstream_st;
  call->streams[*stream] = std::make_shared<Queue>(Queue{chosen_device().value_or(0)});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call;
  const std::shared_ptr<Queue> queue = call->queue_of(stream, "cudaStreamDestroy");
  QueuePosition{queue, queue->done + queue->steps.size()}.reach();
  call->streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const Call call;
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call call;
  event->queue = call->queue_of(stream, "cudaEventRecord");
  event->place = event->queue->done + event->queue->steps.size();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call call;
  ++shardtensor::test::queries_by_this_thread();
  return event->reach() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Call call;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Call call;
  Machine::enqueue(call->queue_of(stream, "cudaStreamWaitEvent"),
                   [position = QueuePosition(*event)] { return position.reach(); });
  return cudaSuccess;
}

// Pageable memory would make the real call wait, so it counts as a violation.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Call call;
  const std::shared_ptr<Queue>& queue = call->queue_of(stream, "cudaMemcpyAsync");
  Machine::enqueue(queue, [=, device = queue->device] {
    if (machine().may_touch(to, bytes, device, "a copy") &&
        machine().may_touch(from, bytes, device, "a copy")) {
      std::memcpy(to, from, bytes);
    }
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*entry*/) {
  const Call call;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared*/, cudaStream_t stream) {
  const Call call;
  call->require(grid.x > 0 && block.x > 0 && block.x <= 1024, "an invalid launch geometry");
  ++call->counts.launches;
  const std::shared_ptr<Queue>& queue = call->queue_of(stream, "cudaLaunchKernel");
  auto* const step_of = reinterpret_cast<cuda::Entry*>(const_cast<void*>(entry));
  Machine::enqueue(queue, step_of(arguments[0], grid.x, block.x, queue->device));
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
