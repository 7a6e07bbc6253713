// These cases count the bytes that are read, to show that no chunk is decoded many times.

#include "shardtensor/io/data/sample_block_cache.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

bool skips_without_counted_reads() {
  if (skips_without(OptionalPart::kZarr)) return true;
  if (bytes_read_by_process() == 0) skip("the kernel does not count the bytes read");
  return bytes_read_by_process() == 0;
}

Tensor saved_counting_stack(const std::string& path, const Shape& shape, const Shape& chunks) {
  const Tensor stack = arange(shape).astype(DType::kFloat32);
  save(path, replicated(stack, DeviceMesh(World::alone(), {1})),
       {.chunks = chunks, .zstd_level = 0});
  return stack;
}

TEST_CASE("an epoch reads a chunk that spans many samples only twice, in any order") {
  if (skips_without_counted_reads()) return;
  const Scratch scratch(World::alone());
  const Tensor stack = saved_counting_stack(scratch / "a.zarr", {95, 30, 100}, {50, 16, 100});
  for (const int64_t stride : {1, 37}) {
    const data::Reader reader = data::zarr_reader(scratch / "a.zarr");
    const int64_t before = bytes_read_by_process();
    for (int64_t step = 0; step < 95; ++step) {
      const int64_t index = step * stride % 95;
      CHECK((bytes_in(reader[index]["data"].plain()) == bytes_in(stack.select(0, index))));
    }
    CHECK(bytes_read_by_process() - before < 3 * 4 * stack.numel());
  }
}

TEST_CASE("blocks of samples give the right values, however little of a chunk fits in one") {
  const Tensor stack = arange({3, 23, 2});
  struct ChunkedStack final : internal::StoreNode {
    explicit ChunkedStack(const Tensor& values) : field(internal::field_of(values)) {
      entry_ = field->entry();
      entry_.chunks = {3, 10, 2};
    }
    void read(const Box& box, const internal::Region& to) const override { field->read(box, to); }
    internal::Field field;
  };
  const Tensor sample = Tensor::empty({2, 1, 2}, stack.dtype());
  for (const int64_t samples_in_block : {0, 1, 3, 4, 7, 100}) {
    internal::SampleBlockCache cache;
    for (int64_t index = 0; index < 23; ++index) {
      const Box box = {{1, index, 0}, sample.shape()};
      cache.read(ChunkedStack(stack), "", 1, samples_in_block * sample.region().bytes(), box,
                 sample.region());
      CHECK(bytes_in(sample) == bytes_in(stack.slice(box)));
    }
  }
}

TEST_CASE("convert reads each chunk once, whether chunks hold a step or span all steps") {
  if (skips_without_counted_reads()) return;
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  // The array is larger than a block of `convert`.
  for (const Shape& chunks : {Shape{1, 500, 600}, Shape{32, 500, 200}}) {
    const Tensor stack = saved_counting_stack(scratch / "a.zarr", {32, 500, 600}, chunks);
    for (const char* target : {"b.zarr", "b.npy"}) {
      const int64_t before = bytes_read_by_process();
      convert(World::alone(), scratch / "a.zarr", scratch / target, {.zstd_level = 0});
      CHECK(bytes_read_by_process() - before < 5 * stack.numel());
      CHECK((bytes_in(load(scratch / target, mesh, {Replicate()}).local()) == bytes_in(stack)));
    }
  }
}

}  // namespace
}  // namespace shardtensor::test
