#include <cmath>

#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

// Writes a Zarr v2 array of int16 [50, -32767, 1025, 0], as the member "t" of a group.
void put_packed(const Scratch& scratch, const std::string& fill, const std::string& attributes) {
  scratch.put("g.zarr/.zgroup", R"({"zarr_format": 2})");
  scratch.put("g.zarr/t/.zarray",
              R"({"zarr_format": 2, "shape": [4], "chunks": [4], "dtype": "<i2", "order": "C", )"
              R"("compressor": null, "filters": null, "fill_value": )" +
                  fill + "}");
  scratch.put("g.zarr/t/.zattrs", "{" + attributes + "}");
  scratch.put("g.zarr/t/0", bytes_in(from_vector<int16_t>({50, -32767, 1025, 0}, {4})));
}

// Replaces each NaN with -1, since NaN equals nothing.
Values marked(Values values) {
  std::ranges::replace_if(values, [](double value) { return std::isnan(value); }, -1);
  return values;
}

TEST_CASE("packed values are decoded by load and the readers, unless raw ones are asked for",
          "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3, 6}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "g.zarr";
    const Values decoded = {280.5, -1, 290.25, 280};
    const Values stored = {50, -32767, 1025, 0};
    const std::string packing = R"("scale_factor": 0.01, "add_offset": 280)";
    for (const char* more : {R"(, "_ARRAY_DIMENSIONS": ["x"])", ""}) {
      put_packed(scratch, "-32767", packing + more);
      EXPECT_EQ(marked(values_in(load(path, mesh, {Shard(0)}))), decoded);
    }
    EXPECT_EQ(marked(values_in(load(path, mesh, {Shard(0)}, {.box = Box{{1}, {2}}}))),
              {-1, 290.25});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {.raw = true})), stored);
    EXPECT(inspect(path)[1].dtype == DType::kInt16);
    for (int64_t index = 0; index < 4; ++index) {
      EXPECT_EQ(marked(values_at(data::zarr_reader(path, {}, {.mesh = mesh})[index]["t"])),
                {decoded[index]});
      EXPECT_EQ(values_at(data::zarr_reader(path, {}, {.raw = true})[index]["t"]), {stored[index]});
    }

    put_packed(scratch, "null", R"("scale_factor": "a tenth")");
    EXPECT_ERROR(load(path, mesh, {Shard(0)}), "g.zarr", "scale_factor", "a tenth", "raw");
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {.raw = true})), stored);
  });
}

TEST_CASE("a large packed array is decoded in several blocks") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  // Each chunk is a block of its own. Only the last is written, and only its start is read.
  constexpr int64_t kChunk = 20 << 20;
  scratch.put("a.zarr/.zarray",
              R"({"zarr_format": 2, "shape": [62914560], "chunks": [20971520], "dtype": "|u1", )"
              R"("order": "C", "compressor": null, "filters": null, "fill_value": 0})");
  scratch.put("a.zarr/.zattrs", R"({"add_offset": 0.5})");
  scratch.put("a.zarr/2", "\x01\x02" + std::string(kChunk - 2, '\x03'));
  EXPECT_EQ(
      values_in(load(scratch / "a.zarr", mesh, {Shard(0)}, {.box = Box{{2 * kChunk - 2}, {5}}})),
      {0.5, 0.5, 1.5, 2.5, 3.5});
}

TEST_CASE("the fill value of a plain Zarr array is an ordinary value") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  put_packed(scratch, "0", "");
  EXPECT(load(scratch / "g.zarr", mesh, {Shard(0)}).dtype() == DType::kInt16);
  put_packed(scratch, "0", R"("scale_factor": 2)");
  EXPECT_EQ(values_in(load(scratch / "g.zarr", mesh, {Shard(0)})), {100, -65534, 2050, 0});
}

}  // namespace
}  // namespace shardtensor::test
