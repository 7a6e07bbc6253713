// These cases hold in every build. Each checks a call's result if its format is there, and its
// error if not.

#include <filesystem>

#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

void expect_needs(OptionalPart part, const std::string& option, const std::function<void()>& call) {
  const std::optional<Error> error = error_of(call);
  const std::string message = error ? error->what() : "";
  set_context(option + ": " + message);
  EXPECT_EQ(error && error->code() == ErrorCode::kUnavailable, !internal::has_part(part));
  EXPECT_EQ(message.find(option) != std::string::npos, !internal::has_part(part));
}

TEST_CASE("a file of a format that is left out is recognised, on every rank", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    struct Sample {
      const char* path;
      const char* within;
      const char* content;
      OptionalPart part;
      const char* option;
    };
    using enum OptionalPart;
    for (const Sample& sample : {
             Sample{"a", "", "PK\3\4", kNpz, "SHARDTENSOR_NPZ"},
             Sample{"b", "", "\x89HDF\r\n\x1a\n", kHdf5, "SHARDTENSOR_HDF5"},
             Sample{"h", "", "CDF\1", kNetcdf, "SHARDTENSOR_NETCDF"},
             Sample{"i", "", "{}", kJson, "SHARDTENSOR_JSON"},
             Sample{"c", "/zarr.json", "{}", kZarr, "SHARDTENSOR_ZARR"},
             Sample{"d", "/.zarray", "{}", kZarr, "SHARDTENSOR_ZARR"},
             Sample{"e", "/.zgroup", "{}", kZarr, "SHARDTENSOR_ZARR"},
             Sample{"f", "/meta.json", "{}", kJson, "SHARDTENSOR_JSON"},
             Sample{"g", "/_tensordict/meta.json", "{}", kJson, "SHARDTENSOR_JSON"},
         }) {
      const std::string path = scratch / sample.path;
      scratch.put(std::string(sample.path) + sample.within, sample.content);
      expect_needs(sample.part, sample.option, [&] { load(path, mesh, {Shard(0)}); });
      expect_needs(sample.part, sample.option, [&] { inspect(path); });
      expect_needs(sample.part, sample.option, [&] { convert(world, path, scratch / "to.npy"); });
    }
  });
}

TEST_CASE("without Zarr nothing is written in its place, and .npy files still work", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor values = along(mesh, {1, 2, 3, 4, 5}, DType::kInt16);
    save(scratch / "a.npy", values);
    convert(world, scratch / "a.npy", scratch / "b.npy");
    EXPECT_EQ(values_in(load(scratch / "b.npy", mesh, {Shard(0)})), {1, 2, 3, 4, 5});

    const auto expect_needs_zarr = [](const std::function<void()>& call) {
      expect_needs(OptionalPart::kZarr, "SHARDTENSOR_ZARR", call);
    };
    CheckpointWriter state(world);
    state.add("values", values);
    expect_needs_zarr([&] { save(scratch / "a.zarr", values); });
    expect_needs_zarr([&] { convert(world, scratch / "a.npy", scratch / "b.zarr"); });
    expect_needs_zarr([&] { state.save(scratch / "run"); });
    expect_needs_zarr([&] { state.start_save(scratch / "run").wait(); });
    expect_needs_zarr([&] { CheckpointReader(world, scratch / "run").names(); });
    scratch.once([&] {
      EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch / ""), {}),
                internal::has_part(OptionalPart::kZarr) ? 5 : 2);
    });
  });
}

TEST_CASE("an array in Blosc needs that codec to be read, but not to be replaced", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string group = R"({"zarr_format": 3, "node_type": "group"})";
    const std::string array = R"({"zarr_format": 3, "node_type": "array", "shape": [2],
        "data_type": "int16", "fill_value": 7, "chunk_key_encoding": "default",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2]}},
        "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1],
                    "codecs": ["bytes", "blosc"], "index_codecs": ["bytes"]}}]})";
    scratch.put("g/zarr.json", group);
    scratch.put("g/x/zarr.json", array);
    scratch.put("g/y/zarr.json", array);
    expect_needs(OptionalPart::kBlosc, "SHARDTENSOR_BLOSC",
                 [&] { EXPECT_EQ(values_in(load(scratch / "g/x", mesh, {Shard(0)})), {7, 7}); });
    expect_needs(OptionalPart::kBlosc, "SHARDTENSOR_BLOSC",
                 [&] { convert(world, scratch / "g", scratch / "to.zarr"); });
    save(scratch / "g/x", along(mesh, {1, 2}, DType::kInt16));
    EXPECT_EQ(values_in(load(scratch / "g/x", mesh, {Shard(0)})), {1, 2});
  });
}

TEST_CASE("an array in LZ4 or BZ2 needs that codec to be opened") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  const auto open_with = [&](const std::string& codec) {
    scratch.put("a/.zarray", R"({"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "<i2",
        "order": "C", "compressor": {"id": ")" +
                                 codec + R"("}})");
    CHECK(inspect(scratch / "a").at(0).format == "Zarr v2, " + codec);
  };
  expect_needs(OptionalPart::kLz4, "SHARDTENSOR_LZ4", [&] { open_with("lz4"); });
  expect_needs(OptionalPart::kBz2, "SHARDTENSOR_BZ2", [&] { open_with("bz2"); });
}

}  // namespace
}  // namespace shardtensor::test
