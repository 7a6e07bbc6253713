#include <absl/strings/str_replace.h>

// These cases need no Python. netcdf_test.py compares many more files with xarray.

#include <filesystem>

#include "shardtensor/io/store.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

std::string netcdf_words(std::initializer_list<uint32_t> words) {
  std::string bytes;
  for (const uint32_t word : words) {
    for (const int shift : {24, 16, 8, 0}) bytes.push_back(static_cast<char>(word >> shift));
  }
  return bytes;
}

// This file has the variables char name(t, n) and int v(t, x), with two records.
std::string classic_netcdf_sample() {
  const auto name = [](std::string text) {
    const std::string length = netcdf_words({static_cast<uint32_t>(text.size())});
    text.resize(4);
    return length + text;
  };
  const auto header = [&](uint32_t begin) {
    return "CDF\x01" + netcdf_words({2, 10, 3}) + name("t") + netcdf_words({0}) + name("x") +
           netcdf_words({5}) + name("n") + netcdf_words({4, 12, 1}) + name("step") +
           netcdf_words({4, 1, 7, 11, 2}) + name("name") +
           netcdf_words({2, 0, 2, 0, 0, 2, 4, begin}) + name("v") +
           netcdf_words({2, 0, 1, 0, 0, 4, 20, begin + 4});
  };
  return header(static_cast<uint32_t>(header(0).size())) + std::string("ab\0\0", 4) +
         netcdf_words({0, 1, 2, 3, 4}) + "Kö!" + netcdf_words({5, 6, 7, 8, 9});
}

bool skips_without_classic_netcdf() {
  return skips_without(OptionalPart::kNetcdf) || skips_without(OptionalPart::kHdf5);
}

TEST_CASE("ranks read their shards of a classic NetCDF file at the same time", "[ranks]") {
  if (skips_without_classic_netcdf()) return;
  on_ranks({1, 3, 6}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    scratch.put("a.nc", classic_netcdf_sample());
    for (const int dim : {0, 1}) {
      EXPECT_EQ(values_in(load(scratch / "a.nc", mesh, {Shard(dim)}, {.member = "v"})),
                {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
    }
    const data::Reader reader =
        data::hdf5_reader(scratch / "a.nc", {.fields = {"v", "step"}},
                          {.mesh = mesh, .placements = {{"v", {Shard(0)}}}});
    EXPECT_EQ(values_at(reader[1]["v"]), {5, 6, 7, 8, 9});
    EXPECT_EQ(values_at(reader[1]["step"]), {7});
  });
}

TEST_CASE("the characters of a classic NetCDF file are joined into UTF-8 texts") {
  if (skips_without_classic_netcdf()) return;
  const Scratch scratch(World::alone());
  scratch.put("a.nc", classic_netcdf_sample());
  const std::unique_ptr<internal::StoreNode> file = internal::open_stored(scratch / "a.nc");
  const internal::TextArray names = file->read_texts("name").value();
  CHECK(names.texts == std::vector<std::string>{"ab", "Kö!"});
  CHECK(names.entry.shape == Shape{2});
  CHECK(names.entry.dimension_names == std::vector<std::string>{"t"});
  CHECK_FALSE(file->read_texts("v").has_value());
  scratch.put("a.nc", absl::StrReplaceAll(classic_netcdf_sample(), {{"Kö!", "K\xf6ln"}}));
  CHECK(inspect(scratch / "a.nc").at(1).problem.starts_with("holds texts that are not UTF-8"));
}

TEST_CASE("a variable of a classic NetCDF file may have a slash in its name") {
  if (skips_without_classic_netcdf()) return;
  const Scratch scratch(World::alone());
  scratch.put("a.nc", absl::StrReplaceAll(classic_netcdf_sample(), {{"name", "a/bc"}}));
  const StoredEntry entry = inspect(scratch / "a.nc").at(2);
  CHECK((entry.name == "a/bc" && entry.is_text));
}

TEST_CASE("a classic NetCDF file is refused if any of it is missing") {
  if (skips_without_classic_netcdf()) return;
  const Scratch scratch(World::alone());
  const std::string path = scratch / "a.nc";
  const std::string content = classic_netcdf_sample();
  scratch.put("a.nc", content);
  const std::unique_ptr<internal::StoreNode> opened = internal::open_stored(path, "v");
  on_ranks({1}, [&](World& /*world*/) {
    for (size_t size = content.size() - 1; size >= 4; --size) {
      std::filesystem::resize_file(path, size);
      EXPECT_ERROR(inspect(path), "is truncated");
    }
    const Tensor values = Tensor::empty({2, 5}, DType::kInt32);
    EXPECT_ERROR(opened->read({{0, 0}, {2, 5}}, values.region()), "became shorter");
  });
}

TEST_CASE("a huge number anywhere in a classic NetCDF header is refused or harmless") {
  if (skips_without_classic_netcdf()) return;
  const Scratch scratch(World::alone());
  const std::string content = classic_netcdf_sample();
  int refused = 0;
  for (size_t offset = 4; offset < content.size(); offset += 4) {
    for (const uint32_t number : {0x7ffffff0U, 0xffffffffU}) {
      scratch.put("a.nc", std::string(content).replace(offset, 4, netcdf_words({number})));
      try {
        const StoredEntry last = inspect(scratch / "a.nc").back();
        CHECK(last.shape.numel() <= 10);
      } catch (const Error& error) {
        CHECK(error.code() == ErrorCode::kIo);
        ++refused;
      }
    }
  }
  // The header has 41 words. Six names, a value, and two each of sizes and empty tags are free.
  CHECK(refused == 2 * (41 - 11));
}

}  // namespace
}  // namespace shardtensor::test
