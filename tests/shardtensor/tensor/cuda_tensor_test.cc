#include <dlpack/dlpack.h>

#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

const Device kGpu = Device::cuda(0);

TEST_CASE("tensors go to a GPU and back, in pieces and from any view", "[gpu]") {
  if (!has_gpu()) return;
  for (const Shape& shape : {Shape{0, 2}, Shape{3, 5}, Shape{2100, 2101}}) {
    const Tensor source = arange(shape);
    const Tensor on_gpu = source.transpose(0, 1).to(kGpu);
    const std::vector<float> expected = source.to_vector<float>();
    source.fill(-1);
    CHECK(on_gpu.device() == kGpu);
    CHECK(on_gpu.is_contiguous());
    EXPECT_EQ(on_gpu.transpose(0, 1).to_vector<float>(), expected);
  }
  const Tensor grid = Tensor::zeros({2, 3}, DType::kFloat32, kGpu);
  grid.select(1, 1).copy_from(from_vector<float>({7, 8}, {2}));
  EXPECT_EQ(grid.to(Device::cuda(gpu_count() - 1)).to_vector<float>(), {0, 7, 0, 0, 8, 0});
  CHECK(grid.select(0, 1).select(0, 1).item<int>() == 8);
  CHECK(to_string(grid) == "Tensor(float32, [2, 3], cuda:0)");
}

TEST_CASE("pinned memory moves in place, and is not reused while it does", "[gpu]") {
  if (!has_gpu()) return;
  std::vector<Tensor> uploads;
  for (int value = 0; value < 5; ++value) {
    const Tensor pinned = Tensor::pinned({1000}, DType::kInt32, kGpu);
    CHECK((pinned.is_pinned() && pinned.device().is_cpu()));
    pinned.fill(value);
    uploads.push_back(pinned.to(kGpu, {.non_blocking = true}));
  }
  for (int value = 0; value < 5; ++value) {
    const Tensor back = uploads[value].to(Device::cpu(), {.non_blocking = true});
    CHECK(back.is_pinned());
    synchronize(current_stream(kGpu));
    EXPECT_EQ(back.to_vector<int>(), std::vector<int>(1000, value));
  }
  release_cached_memory();
}

TEST_CASE("work goes on the program's stream, and uses its pointers", "[gpu]") {
  if (!has_gpu()) return;
  const OwnStream own(kGpu);
  {
    const StreamGuard guard(own.stream);
    CHECK(current_stream(kGpu) == own.stream);
    CHECK(current_stream(Device::cuda(1)).handle == nullptr);
    const Tensor owner = arange({6}).to(kGpu);
    borrow(owner.data<float>() + 1, {2}, {3}, kGpu).fill(9);
    EXPECT_EQ(owner.to_vector<float>(), {0, 9, 2, 3, 9, 5});

    DLManagedTensor* managed = to_dlpack(owner);
    CHECK(managed->dl_tensor.device.device_type == kDLCUDA);
    CHECK(from_dlpack(managed).device() == kGpu);
  }
  CHECK(current_stream(kGpu).handle == nullptr);
  float on_host = 0;
  EXPECT_ERROR(borrow(&on_host, {1}, {}, kGpu), "borrow", "is on cpu, not cuda:0");
  EXPECT_ERROR(Tensor::empty({1}, DType::kInt8, Device::cuda(99)), "cuda:99", "choose one from 0");
  const std::optional<Error> error =
      error_of([] { Tensor::empty({int64_t{1} << 50}, DType::kInt8, kGpu); });
  EXPECT(error && error->code() == ErrorCode::kOutOfMemory);
  CHECK(Tensor::zeros({}, DType::kInt8, kGpu).item<int>() == 0);
}

TEST_CASE("record_stream keeps freed memory until that stream has used it", "[gpu]") {
  if (!has_fakes()) return;
  const OwnStream side(kGpu);
  const DeviceMesh mesh(World::alone(), {1}, {.backend = Backend::kNccl});
  const auto read_on_side = [&](const std::function<void(const ShardTensor&)>& record) {
    ShardTensor source = full(ShardSpec(mesh, {4}, {Shard(0)}), 7);
    synchronize(current_stream(kGpu));
    record(source);
    const auto on_side = [&](const auto& fn) {
      const StreamGuard guard(side.stream);
      return fn();
    };
    const Tensor copy = on_side([&] { return source.local().clone(); });
    source = {};
    synchronize(current_stream(kGpu));
    return on_side([&] { return copy.to_vector<int>(); });
  };
  EXPECT_EQ(read_on_side([&](const ShardTensor& x) { x.record_stream(side.stream); }),
            {7, 7, 7, 7});
  EXPECT_EQ(read_on_side(
                [&](const ShardTensor& x) { x.local().slice(0, 1, 2).record_stream(side.stream); }),
            {7, 7, 7, 7});
  EXPECT_EQ(fakes()->violations_in([&] { read_on_side([](const ShardTensor&) {}); }),
            {"a kernel touches memory that is freed or not its GPU's"});
}

TEST_CASE("CPU meshes make no CUDA call, however many GPUs there are", "[gpu]") {
  const auto use_cpu_mesh = [](World& world) {
    const DeviceMesh mesh(world, {2});
    const ShardTensor x = from_local(arange({world.rank() + 1, 3}), mesh, {Shard(0)});
    const ShardTensor y = with_halo(x.redistribute({Shard(1)}), {.width = {1, 1}});
    y.record_stream({Device::cpu()});
    synchronize(current_stream(mesh.device()));
    EXPECT(y.device().is_cpu() &&
           scatter_tensor(y.gather(0), 0, mesh, {Shard(0)}).device().is_cpu());
    EXPECT_EQ(sum(y).item<int>(), 18);
  };
  if (fakes() == nullptr) return skip("it is for the fakes of CUDA and NCCL");
  REQUIRE(gpu_count() == 8);
  const int64_t before = fakes()->counts().calls;
  on_ranks({2}, use_cpu_mesh);
  CHECK(fakes()->counts().calls == before);
}

}  // namespace
}  // namespace shardtensor::test
