#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

TEST_CASE("a format that is not read is named on every rank, with advice", "[ranks]") {
  using namespace std::string_literals;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    // Each of these is the start of a file that the format's own writer made.
    const std::string torch = "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02";
    const std::string tar = std::string(257, 'a') + "ustar" + std::string(250, ' ');
    const std::vector<std::array<std::string, 3>> samples = {
        {torch, "PyTorch pickle", "safetensors.torch.save_file"},
        {"\x80\x04\x95\x0a", "Python pickle", "numpy.savez"},
        {"GRIB\xff\xff\0\2"s, "GRIB", "cfgrib"},
        {"HTXA50 ECMF 011200\r\r\nGRIB\0\0\x6b\1"s, "GRIB", "cfgrib"},
        {"\x0e\x03\x13\x01", "HDF4", "nccopy"},
        {"\x1f\x8b\x08", "gzip", "gzip -dc"},
        {"BZh91AY", "bzip2", "bzip2 -dc"},
        {"\3757zXZ", "xz", "xz -dc"},
        {"\x28\xb5\x2f\xfd", "zstd", "zstd -dc"},
        {tar + "\x89HDF\r\n\x1a\n", "tar archive", "tar -xf"},
        {"PAR1\x15", "Parquet", "read_parquet"},
        {"ARROW1", "Arrow", "read_feather"},
        {"MATLAB 5.0 MAT-file", "MATLAB", "loadmat"},
        {"II*\0"s, "TIFF", "tifffile"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS", "git lfs pull"},
        {"\n<!DOCTYPE html>", "web page", "download"},
        {"GRIB is a format", "no known format", "NetCDF"},
        {"", "is empty", "NetCDF"}};
    for (const auto& [content, format, advice] : samples) {
      scratch.put("file.nc", content);
      EXPECT_ERROR(load(scratch / "file.nc", mesh, {Shard(0)}), "file.nc", format, advice);
    }
    scratch.put("model/pytorch_model.bin", torch);
    EXPECT_ERROR(inspect(scratch / "model"), "pytorch_model.bin", "PyTorch pickle");
    scratch.put("store/.zarray", "{}");
    EXPECT_ERROR(inspect(scratch / "store/.zarray"), "name the folder");
  });
}

TEST_CASE("a model's folder opens its safetensors file, and an index is known by its content") {
  if (skips_without(OptionalPart::kJson)) return;
  const Scratch scratch(World::alone());
  const std::string header = R"({"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
  const std::string file =
      static_cast<char>(header.size()) + std::string(7, '\0') + header + "\5\6";
  const std::string index = R"( {"metadata": {}, "weight_map": {"w": "part.safetensors"}})";
  scratch.put("whole/model.safetensors", file);
  scratch.put("sharded/part.safetensors", file);
  scratch.put("sharded/model.safetensors.index.json", index);
  scratch.put("sharded/renamed", index);
  const DeviceMesh mesh(World::alone(), {1});
  for (const char* name : {"whole", "sharded", "sharded/renamed"})
    EXPECT_EQ(values_in(load(scratch / name, mesh, {Shard(0)})), {5, 6});
}

}  // namespace
}  // namespace shardtensor::test
