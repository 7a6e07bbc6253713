#include <absl/strings/str_replace.h>
#include <shardtensor/io.h>

#include <filesystem>
#include <set>

#include "shardtensor/io/formats/compression.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/support/plain_array.h"
#include "tests/support/scratch.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

TEST_CASE("an array is saved from any layout, and any part of it loaded into any other",
          "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3, 4, 6}, [](World& world) {
    const Scratch scratch(world);
    Sweep sweep(world, 8);
    Random& random = sweep.random;
    sweep.repeat(12, [&] {
      Shape shape;
      WriteOptions options = {.zstd_level = random.between(0, 1)};
      Box box;
      const bool is_zarr = random.chance(70);
      for (int dims = random.between(0, 3); dims > 0; --dims) {
        const int extent = random.between(random.chance(90) ? 1 : 0, 7);
        const int start = random.between(0, extent / 2);
        shape.push_back(extent);
        if (is_zarr) options.chunks.push_back(random.between(2, 5));
        box.offset.push_back(start);
        box.shape.push_back(extent - start - random.between(0, extent / 3));
      }
      const DType dtype = random.pick<DType>({DType::kInt16, DType::kFloat32, DType::kComplex128,
                                              is_zarr ? DType::kBFloat16 : DType::kUInt8});
      const Tensor values = arange(shape).astype(DType::kInt8).astype(dtype);
      const ShardSpec from = sweep.spec(shape);
      const std::string path = scratch / (is_zarr ? "a.zarr" : "a.npy");
      save(path, scatter_tensor(values, 0, from.mesh(), from.placements(), from.cuts()), options);
      if (!is_zarr) EXPECT_EQ(values_of(load_npy(path)), values_of(values));

      const ShardSpec to = sweep.spec(box.shape);
      const ShardTensor loaded =
          load(path, to.mesh(), to.placements(), {.cuts = to.cuts(), .box = box});
      EXPECT(loaded.spec() == to && loaded.dtype() == dtype);
      if (to.mesh().is_member())
        EXPECT_EQ(values_of(loaded.full_tensor().to(Device::cpu())), values_of(values.slice(box)));
    });
  });
}

TEST_CASE("a large array is saved in rounds, and only what crosses a cut travels", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = arange(ShardSpec(mesh, {3000, 3000}, {Shard(1)}, {{}, {2000, 0, 1000}}));
    EXPECT_EQ(
        received_in(world,
                    [&] { save(scratch / "x.zarr", x, {.chunks = {700, 500}, .zstd_level = 0}); }),
        0);
    save(scratch / "x.npy", x);
    for (const char* name : {"x.zarr", "x.npy"})
      EXPECT(all(load(scratch / name, mesh, {Shard(1)}) == x).item<bool>());
  });
}

// Returns the metadata of a 1-D array of int8, with the fill value -1.
std::string zarr_json(int64_t length, int64_t chunk, const std::string& codecs) {
  return R"({"zarr_format": 3, "node_type": "array", "data_type": "int8", "fill_value": -1, "chunk_key_encoding": {"name": "default"}, "shape": [)" +
         std::to_string(length) +
         R"(], "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [)" +
         std::to_string(chunk) + R"(]}}, "codecs": [)" + codecs + "]}";
}

TEST_CASE("a read that reaches a Zarr shard that was never written gets the fill value",
          "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    scratch.put(
        "a/zarr.json",
        zarr_json(
            10, 8,
            R"({"name": "sharding_indexed", "configuration": {"chunk_shape": [2], "codecs": ["bytes"], "index_codecs": ["bytes"]}})"));
    const auto shard_with = [](uint64_t last_offset) {
      const std::array<uint64_t, 8> index = {0, 2, 2, 2, 4, 2, last_offset, 2};
      return std::string("\0\1\2\3\4\5\6\7", 8) +
             std::string(reinterpret_cast<const char*>(index.data()), sizeof index);
    };
    scratch.put("a/c/0", shard_with(6));
    EXPECT_EQ(values_in(load(scratch / "a", mesh, {Shard(0)}, {.box = Box{{3}, {7}}})),
              {3, 4, 5, 6, 7, -1, -1});
    scratch.put("a/c/0", shard_with(UINT64_MAX - 1));
    EXPECT_ERROR(load(scratch / "a", mesh, {Shard(0)}), "chunk c/0", "points beyond");
  });
}

TEST_CASE("a damaged, absurd or unsupported store is named on every rank, with its cause",
          "[ranks]") {
  if (skips_without(OptionalPart::kZarr) || skips_without(OptionalPart::kBlosc)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "a.zarr";
    const auto refuse = [&](const std::string& metadata, const std::string& words) {
      scratch.put("a.zarr/zarr.json", metadata);
      EXPECT_ERROR(load(path, mesh, {Shard(0)}), "a.zarr", words);
    };
    const std::string plain = zarr_json(9, 3, R"("bytes")");
    const auto changed = [&](const char* from, const char* to) {
      return absl::StrReplaceAll(plain, {{from, to}});
    };
    refuse(plain.substr(0, 50), "damaged JSON");
    refuse(R"({"attributes": )" + std::string(100000, '['), "more than 64 deep");
    refuse(changed("int8", "r16"), "no dtype matches");
    refuse(changed("-1", "300"), "fill value");
    refuse(changed("[9]", "[-9]"), "shape");
    refuse(changed("[3]", "[0]"), "chunk shape");
    refuse(changed("[9]", "[4000000000, 4000000000, 4000000000]"), "absurdly large");
    refuse(changed("\"shape\"", R"("storage_transformers": [{"name": "x"}], "shape")"),
           "storage_transformers");
    refuse(zarr_json(9, 3, R"("bytes", "lzma")"), "lzma");
    refuse(zarr_json(9, int64_t{1} << 40, R"("bytes", "zstd")"), "over the limit");
    refuse(zarr_json(1 << 28, 1, R"("bytes")"), "chunks for one rank");
    refuse(zarr_json(int64_t{1} << 57, 1 << 30, R"("bytes")"), "does not fit in memory");

    scratch.put("a.zarr/c/2", "ab");
    refuse(plain, "chunk c/2 that has 2 bytes where 3 belong");
    for (const char* codec : {"zstd", "gzip", "blosc", "crc32c"})
      refuse(zarr_json(9, 3, R"("bytes", ")" + std::string(codec) + '"'),
             "chunk c/2 that is damaged");
    const std::vector<std::byte> bomb = internal::packed_chunk(std::vector<std::byte>(1 << 24), 1);
    scratch.put("a.zarr/c/2", {reinterpret_cast<const char*>(bomb.data()), bomb.size()});
    refuse(zarr_json(9, 3, R"("bytes", "zstd", "crc32c")"), "expands beyond the 3 bytes");

    scratch.put(
        "zarr.json",
        R"({"zarr_format": 3, "node_type": "group", "attributes": {"x": NaN, "y": "\"NaN["}})");
    EXPECT_EQ(inspect(scratch / "")[0].attributes, R"({"x":"NaN","y":"\"NaN["})");
    EXPECT_ERROR(load(scratch / "", mesh, {Shard(0)}, {"../a.zarr"}), "leaves the store");
    EXPECT_ERROR(load(scratch / "", mesh, {Shard(0)}, {"b"}), "no \"b\"", "\"a.zarr\"");
    EXPECT_ERROR(load(path, mesh, {Shard(0)}, {.box = Box{{5}, {5}}}), "does not hold");
    EXPECT_ERROR(load(path, mesh, {Shard(1)}), "cannot be placed");
    EXPECT_ERROR(load(scratch / "none", mesh, {Shard(0)}), "does not exist");
  });
}

TEST_CASE("save replaces nothing but an array, and resolves a pending sum", "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor sums = sum(arange(ShardSpec(mesh, {3, 2}, {Shard(0)})), 0);
    scratch.put("notes.zarr/thesis", "text");
    EXPECT_ERROR(save(scratch / "notes.zarr", sums), "is not an array");
    EXPECT_EQ(scratch.get("notes.zarr/thesis"), "text");
    EXPECT_ERROR(save(scratch / "a.txt", sums), ".zarr or .npy");
    EXPECT_ERROR(save(scratch / "no/a.npy", sums), "no/a.npy", "cannot be written");
    EXPECT_ERROR(save(scratch / "a.zarr", sums, {.chunks = {1, 1}}), "chunks [1, 1]");
    EXPECT_ERROR(save(scratch / "a.npy", astype(sums, DType::kBFloat16)), "bfloat16");
    EXPECT_ERROR(save(scratch / (std::to_string(world.rank()) + ".npy"), sums), "rank 0 has",
                 "rank 1 has");
    save(scratch / "a.zarr", sums);
    EXPECT_EQ(values_in(load(scratch / "a.zarr", mesh, {Partial()})), {6, 9});
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch / ""), {}), 2);
  });
}

TEST_CASE("what was saved with coordinates or beside others is loaded again", "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "a.zarr";
    const ShardTensor u = along(mesh, {1, 2});
    // Release 0.1.0 saved a bare array.
    scratch.put("a.zarr/zarr.json", zarr_json(1, 1, R"("bytes")"));
    scratch.put("a.zarr/c/0", "a");
    save(path, u,
         {.dimensions = {"x"},
          .attributes = {{"units", "K"}},
          .coordinates = {{"x", 2 * u}, {"depth", 3 * u, {"x"}}, {"run", sum(u)}}});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)})), {1, 2});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"depth"})), {3, 6});
    EXPECT_EQ(inspect(path)[1].attributes, R"({"coordinates":"depth run","units":"K"})");

    save(path, {{"m/s", u}, {"..", 2 * u}});
    EXPECT_EQ(inspect(path).size(), 3);
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"m/s"})), {1, 2});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {".."})), {2, 4});
    EXPECT_ERROR(load(path, mesh, {Shard(0)}), "name one");

    save(path, 5 * u);
    save(path + "/more", u);
    EXPECT_ERROR(save(path, u), "also holds \"more\"");
    EXPECT_ERROR(save(path + "/long", along(mesh, {1, 2, 3}), {.dimensions = {"dim_0"}}),
                 "length 3", "length 2");
    EXPECT_ERROR(save(path + "/more", u, {.coordinates = {{"dim_0", u}}}), "save each");
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"data"})), {5, 10});
  });
}

TEST_CASE("save refuses names and attributes that would be lost, or that xarray would not open",
          "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "a.zarr";
    const ShardTensor u = along(mesh, {1, 2});
    EXPECT_ERROR(save(scratch / "a.npy", u, {.attributes = {{"n", 1}}}), "save Zarr");
    EXPECT_ERROR(save(scratch / "a.npy", {{"u", u}}), "save Zarr");
    EXPECT_ERROR(save(path, std::vector<NamedArray>()), "no arrays");
    EXPECT_ERROR(save(path, u, {.dimensions = {"y", "x"}}), "one name for each");
    EXPECT_ERROR(save(path, reshape(u, {1, 2}), {.dimensions = {"x", "x"}}), "twice");
    EXPECT_ERROR(save(path, u, {.coordinates = {{"x", u}}}), "no array has those dimensions");
    EXPECT_ERROR(save(path, u, {.dimensions = {"x"}, .coordinates = {{"a b", u, {"x"}}}}), "space");
    EXPECT_ERROR(save(path, {{"u", u}, {"v", along(mesh, {1})}}, {.dimensions = {"x"}}),
                 "length 1");
    EXPECT_ERROR(save(path, {{"u", u, {"x"}}, {"x", sum(u)}}), "single number");
    EXPECT_ERROR(save(path, {{"a/b", u}, {"a%2Fb", u}}), "two arrays");
    for (const std::string& name : {std::string(), std::string("\xff"), std::string("\xc0\xaf"),
                                    std::string("a\0b", 3), std::string(256, 'a')})
      EXPECT_ERROR(save(path, {{name, u}}), "1 to 255 bytes of UTF-8");
    EXPECT_ERROR(save(path, u, {.attributes = {{"text", {"\xe9"}}}}), "not UTF-8");
    EXPECT_ERROR(save(path, u, {.attributes = {{"_FillValue", "none"}}}), "a number");
    EXPECT_ERROR(save(path, u, {.attributes = {{"shardtensor_dtype", "bfloat16"}}}), "library");
    EXPECT_ERROR(save(path, {{std::to_string(world.rank()), u}}), "rank 0 has", "rank 1 has");
    EXPECT(std::filesystem::is_empty(scratch / ""));
  });
}

TEST_CASE("sub-meshes save into one group at once, and its metadata has them all", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {3, 1}, {.names = {"run", "x"}, .backend = backend()});
    const std::string path = scratch / "a.zarr";
    save(path, zeros(ShardSpec(mesh, {}, {Replicate(), Replicate()})));
    save(path + "/u" + std::to_string(world.rank()), along(mesh["x"], Values(world.rank() + 1)));
    scratch.once([] {});
    std::set<std::string> names;
    for (const StoredEntry& entry : inspect(path))
      names.insert(entry.dimension_names.begin(), entry.dimension_names.end());
    EXPECT_EQ(names.size(), 3);
    for (const char* name : {"\"u0\"", "\"u1\"", "\"u2\""})
      EXPECT(scratch.get("a.zarr/zarr.json").find(name) != std::string::npos);
  });
}

TEST_CASE("an array that is replaced during a read, or a group that would go stale, is an error") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  const ShardTensor x = along(DeviceMesh(World::alone(), {1}), {1, 2});
  save(scratch / "a.zarr", x, {.chunks = {1}});
  const auto replace = [&](int64_t, int64_t) { save(scratch / "a.zarr", x); };
  EXPECT_ERROR(convert(World::alone(), scratch / "a.zarr", scratch / "b.zarr",
                       {.chunks = {1}, .progress = replace}),
               "was replaced");
  scratch.put("g/zarr.json", R"({"node_type": "group", "consolidated_metadata": {}})");
  EXPECT_ERROR(save(scratch / "g/x", x), "consolidated metadata");
  scratch.put("huge/zarr.json", zarr_json(int64_t{1} << 55, 1 << 20, R"("bytes")"));
  EXPECT_ERROR(convert(World::alone(), scratch / "huge", scratch / "b.npy"), "huge",
               "chunks for each rank");
}

TEST_CASE("reading other files on each rank is refused", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const int rank : {0, 1}) {
      save(scratch / (std::to_string(rank) + ".npy"), along(mesh, {1.0 * rank, 5}));
      scratch.put(std::to_string(rank) + ".zarr/zarr.json",
                  R"({"zarr_format": 3, "node_type": "group"})");
      save(scratch / (std::to_string(rank) + ".zarr/x"), along(mesh, {1.0 * rank, 5}));
    }
    const std::string own = scratch / std::to_string(world.rank());
    EXPECT_ERROR(load(own + ".npy", mesh, {Shard(0)}), "0.npy", "1.npy");
    EXPECT_ERROR(data::zarr_reader(own + ".zarr", {}, {.mesh = mesh}), "0.zarr", "1.zarr");
    EXPECT_ERROR(
        data::Loader(data::zarr_reader(own + ".zarr"), {.batch_size = 2, .replicas = mesh}),
        "0.zarr", "1.zarr");
  });
}

TEST_CASE("crc32c has the check value of RFC 3720's polynomial") {
  CHECK(internal::crc32c(std::as_bytes(std::span("123456789", 9))) == 0xe3069283);
}

}  // namespace
}  // namespace shardtensor::test
