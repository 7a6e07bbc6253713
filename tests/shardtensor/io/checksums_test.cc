#include <filesystem>

#include "shardtensor/build_options.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

#if SHARDTENSOR_WITH_NPZ
#include <zip.h>
#endif

namespace shardtensor::test {
namespace {

#if SHARDTENSOR_WITH_NPZ
// Writes `values` as the member "x" of a .npz archive.
void put_archive(const Scratch& scratch, const std::string& name, const Tensor& values,
                 bool is_deflated) {
  scratch.once([&] {
    save_npy(scratch / "x.npy", values);
    zip_t* archive = zip_open((scratch / name).c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
    zip_file_add(archive, "x.npy", zip_source_file(archive, (scratch / "x.npy").c_str(), 0, 0), 0);
    zip_set_file_compression(archive, 0, is_deflated ? ZIP_CM_DEFLATE : ZIP_CM_STORE, 1);
    EXPECT(zip_close(archive) == 0);
  });
}

TEST_CASE("a flipped bit in a .npz is an error on any number of ranks, whichever part is read",
          "[ranks]") {
  on_ranks({1, 2, 3, 6}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "a.npz";
    const Tensor values = wavy({4, 3000}, 1);
    const ReadOptions corner = {.box = Box{{0, 0}, {1, 2}}};
    const data::FieldOptions window = {.subsampling = {2, {"x"}}};
    const data::ReaderOptions spread = {.mesh = mesh, .placements = {{"x", {Shard(0)}}}};
    for (const bool is_deflated : {false, true}) {
      put_archive(scratch, "a.npz", values, is_deflated);
      EXPECT_EQ(values_in(load(path, mesh, {Shard(1)})), values_at(values));
      EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, corner)),
                values_at(values.slice(*corner.box)));
      EXPECT_EQ(values_at(data::numpy_reader(path, {}, spread)[2]["x"]),
                values_at(values.select(0, 2)));
      const std::string sound = scratch.get("a.npz");
      for (const size_t at : {sound.size() / 9, sound.size() / 2, sound.size() - 200}) {
        std::string flipped = sound;
        flipped[at] ^= 4;
        scratch.put("a.npz", flipped);
        const char* cause = is_deflated ? "write or copy it again" : "CRC";
        for (const Placement& placement : {Shard(0), Shard(1), Replicate()})
          EXPECT_ERROR(load(path, mesh, {placement}), "a.npz", cause);
        EXPECT_ERROR(load(path, mesh, {Shard(0)}, corner), "a.npz", cause);
        EXPECT_ERROR(data::numpy_reader(path)[0], "a.npz", cause);
        EXPECT_ERROR(data::numpy_reader(scratch / "", window)[0], "a.npz", cause);
        EXPECT_ERROR(data::numpy_reader(scratch / "", {}, spread)[0], "a.npz", cause);
      }
    }
  });
}
#endif

TEST_CASE("a missing chunk is an error in an array of ours, and the fill value in another's",
          "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3, 6}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto remove_chunk = [&](const std::string& name) {
      scratch.once([&] { std::filesystem::remove(scratch / name + "/data/c/1"); });
    };
    for (const auto& [dtype, level] : {std::pair(DType::kBFloat16, 0), {DType::kInt16, 9}}) {
      save(scratch / "a.zarr", along(mesh, {1, 2, 3, 4, 5}, dtype), {{2}, level});
      convert(world, scratch / "a.zarr", scratch / "b.zarr", {.chunks = {2}});
      for (const char* name : {"a.zarr", "b.zarr"}) {
        remove_chunk(name);
        EXPECT_ERROR(load(scratch / name, mesh, {Shard(0)}), name, "missing the chunk c/1");
        EXPECT_ERROR(convert(world, scratch / name, scratch / "c.zarr"), "missing the chunk c/1");
      }
    }
    // zarr-python adds this field when it rewrites the metadata.
    scratch.put("a.zarr/data/zarr.json", "{\n  \"storage_transformers\": []," +
                                             scratch.get("a.zarr/data/zarr.json").substr(1));
    EXPECT_EQ(values_in(load(scratch / "a.zarr", mesh, {Shard(0)})), {1, 2, 0, 0, 5});
  });
}

}  // namespace
}  // namespace shardtensor::test
