#include <cstdlib>
#include <filesystem>
#include <set>

#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

TEST_CASE("a field is an array, an attribute or a default, in samples that sort as text") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  put_zarr_group(scratch, "s2.zarr", {{"u", arange({2}).astype(DType::kInt16)}},
                 R"({"v": [[1, 2.5]], "n": 7, "on": true, "u": 0, "name": "x"})");
  put_zarr_group(scratch, "s10.zarr", {{"u", arange({3})}, {"v", arange({})}});
  const data::Reader reader = data::zarr_reader(
      scratch / "", {{"u", "v", "n", "on"}, {{"n", arange({1})}, {"on", arange({2})}}});
  REQUIRE(reader.size() == 2);
  const data::Sample last = reader[-1];
  CHECK(last.metadata.at("source_filename").text() == "s2.zarr");
  CHECK(last.metadata.at("index").number<int>() == 1);
  CHECK(last["u"].plain().to_vector<int16_t>() == std::vector<int16_t>{0, 1});
  CHECK(
      (last["v"].plain().shape() == Shape{1, 2} && last["v"].plain().to_vector<float>()[1] == 2.5));
  CHECK((last["n"].plain().to_vector<int64_t>()[0] == 7 &&
         last["on"].plain().dtype() == DType::kBool));
  reader[0]["on"].plain().fill(9);
  reader.close();
  reader.close();
  CHECK(values_at(reader[0]["on"]) == Values{0, 1});
  CHECK(
      !data::zarr_reader(scratch / "", {}, {.include_index = false})[0].metadata.contains("index"));

  EXPECT_ERROR(reader[2], "no sample 2 among 2");
  EXPECT_ERROR(data::zarr_reader(scratch / "", {{"n"}})[0], "sample 0", "s10.zarr",
               "no field \"n\"", "\"u\", \"v\"");
  EXPECT_ERROR(data::zarr_reader(scratch / "", {{"name"}})[1], "\"name\"", "not a number");
  EXPECT_ERROR(data::zarr_reader(scratch / "s2.zarr/u"), "bare array");
  EXPECT_ERROR(data::numpy_reader(scratch / ""), "nothing that matches \"*.npz\"");
  EXPECT_ERROR(data::hdf5_reader(scratch / "none"), "none", "does not exist");
}

// This is an array of texts with no chunks, as zarr-python describes one.
constexpr const char* kZarrOfEmptyTexts = R"({"zarr_format": 3, "node_type": "array", "shape": [2],
    "data_type": "string", "fill_value": "", "chunk_key_encoding": "default",
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2]}},
    "codecs": ["vlen-utf8"]})";

TEST_CASE("a reader lists the members that cannot be tensors, and stops at a damaged one") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  put_zarr_group(scratch, "s.zarr", {{"u", arange({2, 3})}});
  CHECK(!data::zarr_reader(scratch / "s.zarr")[1].metadata.contains("left_out"));
  scratch.put("s.zarr/names/zarr.json", kZarrOfEmptyTexts);
  const data::Sample sample = data::zarr_reader(scratch / "s.zarr")[1];
  CHECK((sample.fields.size() == 1 && values_at(sample["u"]) == Values{3, 4, 5}));
  CHECK(sample.metadata.at("left_out")[0].text() == "names");
  EXPECT_ERROR(data::zarr_reader(scratch / "s.zarr", {{"u", "names"}})[0], "names", "no dtype");
  scratch.put("s.zarr/v/zarr.json", "{");
  EXPECT_ERROR(data::zarr_reader(scratch / "s.zarr"), "\"v\"", "damaged JSON");

  put_zarr_group(scratch, "a.pmsh", {{"points", arange({2, 2})}, {"point_data/u", arange({2})}});
  scratch.put("a.pmsh/point_data/names/zarr.json", kZarrOfEmptyTexts);
  const data::Sample mesh = data::mesh_reader(scratch / "")[0];
  CHECK(mesh["point_data"].map().size() == 1);
  CHECK(mesh.metadata.at("left_out")[0].text() == "point_data/names");
}

TEST_CASE("targets share one cyclic window, which depends on the seed, the epoch and the index") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  put_zarr_group(scratch, "stack.zarr",
                 {{"a", arange({2, 10})}, {"b", arange({2, 10, 2})}, {"c", arange({2, 4})}});
  const auto reader_of = [&](int64_t points, const std::vector<std::string>& targets,
                             uint64_t seed = 0) {
    return data::zarr_reader(scratch / "stack.zarr", {.subsampling = {points, targets}},
                             {.seed = seed});
  };
  const data::Reader reader = reader_of(4, {"absent", "b", "a"});
  std::vector<int> starts(10);
  int repeats = 0;
  for (int epoch = 0; epoch < 300; ++epoch) {
    reader.set_epoch(epoch);
    const data::Sample sample = reader[1];
    const int start = static_cast<int>(values_at(sample["a"])[0]) - 10;
    ++starts.at(start);
    for (int row = 0; row < 4; ++row) {
      REQUIRE(values_at(sample["a"]).at(row) == 10 + (start + row) % 10);
      REQUIRE(values_at(sample["b"]).at(2 * row + 1) == 21 + 2 * ((start + row) % 10));
    }
    REQUIRE((values_at(sample["c"]) == Values{4, 5, 6, 7} &&
             values_at(reader[1]["a"]) == values_at(sample["a"])));
    repeats += values_at(reader[0]["a"])[0] == start ? 1 : 0;
  }
  CHECK((std::ranges::min(starts) > 12 && repeats < 60));
  CHECK(reader[1].metadata.at("sample_index").number<int>() == 1);
  std::set<Values> by_seed;
  for (uint64_t seed = 0; seed < 9; ++seed)
    by_seed.insert(values_at(reader_of(4, {"a"}, seed)[0]["a"]));
  CHECK(by_seed.size() > 3);
  CHECK(values_at(reader_of(4, {"c"})[0]["c"]) == Values{0, 1, 2, 3});
  CHECK(reader_of(0, {"b"})[0]["b"].plain().shape() == Shape{0, 2});
  EXPECT_ERROR(reader_of(11, {"a"})[0], "10 rows", "11");
  EXPECT_ERROR(reader_of(2, {"a", "c"})[0], "target \"c\"", "as many as the first");
}

TEST_CASE("each rank reads only its part of a window, and together they have the one-rank read",
          "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3, 4}, [](World& world) {
    const Scratch scratch(world);
    put_zarr_group(scratch, "s.zarr", {{"x", arange({12, 2})}, {"y", arange({12})}}, R"({"t": 5})");
    const DeviceMesh mesh(world, {-1}, on_backend());
    const data::FieldOptions fields = {.fields = {"x", "y", "t"}, .subsampling = {5, {"x", "y"}}};
    const data::Reader alone = data::zarr_reader(scratch / "", fields);
    const data::Reader parallel =
        data::zarr_reader(scratch / "", fields, {.mesh = mesh, .placements = {{"x", {Shard(0)}}}});
    for (int epoch = 0; epoch < 8; ++epoch) {
      alone.set_epoch(epoch);
      parallel.set_epoch(epoch);
      data::Sample sample;
      EXPECT_EQ(received_in(world, [&] { sample = parallel[0]; }), 0);
      EXPECT_EQ(sample["x"].tensor().placements(), {Shard(0)});
      for (const std::string& name : fields.fields)
        EXPECT_EQ(values_at(sample[name]), values_at(alone[0][name]));
    }
    EXPECT_ERROR(
        data::zarr_reader(scratch / "", {}, {.mesh = mesh, .placements = {{"z", {Shard(0)}}}})[0],
        "no field \"z\"");
    scratch.put("s.zarr/y/c/3", "junk");
    EXPECT_ERROR(
        data::zarr_reader(scratch / "", {}, {.mesh = mesh, .placements = {{"y", {Shard(0)}}}})[0],
        "\"y\"", "c/3");
  });
}

// Triangle i has the points i, i + 1 and i + 2, and point i lies at (2 i, 2 i + 1).
NamedArrays strip(const std::string& prefix, int64_t triangles) {
  std::vector<int32_t> corners(3 * triangles);
  for (int32_t index = 0; index < std::ssize(corners); ++index)
    corners[index] = index / 3 + index % 3;
  return {{prefix + "points", arange({triangles + 2, 2})},
          {prefix + "cells", from_vector(corners, {triangles, 3})},
          {prefix + "point_data/ids/own", arange({triangles + 2})},
          {prefix + "cell_data/id", arange({triangles})}};
}

// Writes arrays as TensorDict's memory-mapped files. Each folder's listing is left open until the
// end.
void put_memmaps(const Scratch& scratch, const std::string& name, const NamedArrays& arrays) {
  std::map<std::string, std::set<std::string>> listings;
  for (const auto& [key, tensor] : arrays) {
    std::string folder = name + "/_tensordict";
    for (const std::filesystem::path& part : std::filesystem::path(key).parent_path()) {
      listings[folder].insert('"' + part.string() + R"(": {"type": "TensorDict"})");
      const bool is_mesh = part == "interior" || folder.ends_with("boundaries");
      folder += "/" + part.string() + (is_mesh ? "/_tensordict" : "");
    }
    const std::string leaf = std::filesystem::path(key).filename();
    listings[folder].insert((std::ostringstream()
                             << '"' << leaf << R"(": {"dtype": "torch.)" << tensor.dtype()
                             << R"(", "shape": )" << tensor.shape() << '}')
                                .str());
    if (tensor.numel() > 0)
      scratch.put(std::filesystem::path(folder) / (leaf + ".memmap"), bytes_in(tensor));
  }
  for (const auto& [folder, entries] : listings) {
    std::string text = R"({"shape": [], "device": "cpu")";
    for (const std::string& entry : entries) text += ", " + entry;
    scratch.put(folder + "/meta.json", text + "}");
  }
}

// Checks that every cell of a subsampled strip still has the points that it had.
void expect_part_of_strip(const nn::Value& mesh) {
  const Values ids = values_at(mesh["point_data"]["ids"]["own"]);
  const Values cells = values_at(mesh["cells"]);
  const Values cell_ids = values_at(mesh["cell_data"]["id"]);
  EXPECT_EQ(cells.size(), 3 * cell_ids.size());
  for (size_t point = 0; point < ids.size(); ++point)
    EXPECT_EQ(values_at(mesh["points"])[2 * point], 2 * ids[point]);
  for (size_t corner = 0; corner < cells.size(); ++corner)
    EXPECT_EQ(ids.at(static_cast<size_t>(cells[corner])),
              cell_ids[corner / 3] + static_cast<double>(corner % 3));
}

TEST_CASE("a mesh keeps whole cells through its limits, in both stored forms", "[ranks]") {
  if (skips_without(OptionalPart::kZarr) || skips_without(OptionalPart::kJson)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    put_zarr_group(scratch, "zarr/a.pmsh", strip("", 10));
    put_memmaps(scratch, "memmaps/deep/a.pmsh", strip("", 10));
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (uint64_t seed = 0; seed < 8; ++seed) {
      const auto read = [&](const char* form, const data::MeshLimits& limits) {
        return data::mesh_reader(scratch / form, limits, {.seed = seed})[0];
      };
      const data::Sample few_cells = read("zarr", {.cells = 4});
      expect_part_of_strip(few_cells.fields);
      const Values ids = values_at(few_cells["point_data"]["ids"]["own"]);
      const bool wraps = values_at(few_cells["cell_data"]["id"])[0] > 6;
      EXPECT(std::ranges::is_sorted(ids) && ids.size() == (wraps ? 8 : 6) &&
             few_cells["cells"].plain().dtype() == DType::kInt32);
      EXPECT_EQ(values_at(few_cells["cell_data"]["_measure_weights"]), Values(4, 2.5));

      const data::Sample few_points = read("memmaps", {.cells = 10, .points = 5});
      expect_part_of_strip(few_points.fields);
      const auto start = static_cast<int>(values_at(few_points["point_data"]["ids"]["own"])[0]);
      const int before_end = std::min(5, 12 - start);
      EXPECT_EQ(few_points["cells"].plain().shape()[0],
                std::max(before_end - 2, 0) + std::max(3 - before_end, 0));
      EXPECT(few_points["cell_data"].map().size() == 1 && few_points["global_data"].map().empty());

      const data::Sample both =
          data::mesh_reader(scratch / "zarr", {6, 7},
                            {.seed = seed,
                             .mesh = mesh,
                             .placements = {{"points", {Shard(0)}}, {"cell_data", {Shard(0)}}}})[0];
      expect_part_of_strip(both.fields);
      EXPECT_EQ(values_at(both["points"]), values_at(read("memmaps", {6, 7})["points"]));
    }
    scratch.put("memmaps/deep/a.pmsh/_tensordict/points.memmap", "short");
    EXPECT_ERROR(data::mesh_reader(scratch / "memmaps")[0], "a.pmsh", "truncated");
  });
}

TEST_CASE("a domain has its stored and extra boundaries") {
  if (skips_without(OptionalPart::kZarr) || skips_without(OptionalPart::kJson)) return;
  const Scratch scratch(World::alone());
  NamedArrays domain = strip("interior/", 9);
  domain.merge(strip("boundaries/wall/", 6));
  domain.merge(strip("boundaries/inlet/", 2));
  domain["global_data/speed"] = arange({2});
  put_zarr_group(scratch, "run1/d.pdmsh", domain, R"({"physicsnemo_mesh_type": "DomainMesh"})");
  put_memmaps(scratch, "run2/d.pdmsh", domain);
  put_memmaps(scratch, "run1/car.pmsh", strip("", 7));
  put_zarr_group(scratch, "run2/car.pmsh", strip("", 7));
  for (const int index : {0, 1}) {
    const data::Sample sample = data::domain_mesh_reader(
        scratch / "",
        {.limits = {3}, .extra_boundaries = {{"body", "*.pmsh"}, {"inlet", "car*"}}})[index];
    std::string summary;
    for (const nn::Value& name : sample.metadata.at("boundary_names").list()) {
      expect_part_of_strip(sample["boundaries"][name.text()]);
      summary += name.text() +
                 std::to_string(sample["boundaries"][name.text()]["cells"].plain().shape()[0]);
    }
    CHECK(summary == "body7inlet7wall3");
    CHECK(values_at(sample["interior"]["cell_data"]["_measure_weights"]) == Values(3, 3));
    CHECK(values_at(sample["global_data"]["speed"]) == Values{0, 1});

    const data::Sample cloud = data::domain_mesh_reader(scratch / "", {{3, 4}, true, true})[index];
    CHECK((cloud["interior"]["cells"].plain().shape() == Shape{0, 1} &&
           cloud["interior"]["points"].plain().shape()[0] == 4));
    CHECK((cloud["boundaries"].map().empty() && cloud["interior"]["cell_data"].map().empty()));
  }
  EXPECT_ERROR(data::domain_mesh_reader(scratch / "", {.extra_boundaries = {{"wing", "wing*"}}})[0],
               "\"wing\"", "nothing that matches");
  EXPECT_ERROR(data::mesh_reader(scratch / "", {}, {.pattern = "*/*.pdmsh"})[0], "not a Mesh");
}

TEST_CASE("PhysicsNeMo's own mesh reads as described") {
  if (skips_without(OptionalPart::kJson)) return;
  const char* folder = std::getenv("SHARDTENSOR_TEST_DATA");
  if (folder == nullptr) return skip("SHARDTENSOR_TEST_DATA is not set");
  const data::Sample mesh = data::mesh_reader(std::string(folder) + "/mesh_public")[0];
  CHECK(mesh.fields.size() == 5);
  CHECK(mesh["points"].plain().to_vector<float>() ==
        std::vector<float>{0, 0, 1, 0, 0.5, 1, 1.5, 0.5});
  CHECK(mesh["cells"].plain().to_vector<int64_t>() == std::vector<int64_t>{0, 1, 2, 1, 3, 2});
  CHECK(mesh["point_data"]["p_vector"].plain().shape() == Shape{4, 3});
  CHECK(values_at(mesh["point_data"]["p_vector"]) == values_at(arange({12})));
  CHECK(values_at(mesh["point_data"]["p_scalar"]) == Values{0, 1, 2, 3});
  CHECK(values_at(mesh["cell_data"]["c_scalar"]) == Values{0, 1});
  CHECK(values_at(mesh["cell_data"]["c_vector"]) == values_at(arange({6})));
  CHECK(values_at(mesh["global_data"]["g_scalar"]) == Values{42});
  CHECK(values_at(mesh["global_data"]["g_vector"]) == Values{1, 2, 3});
}

TEST_CASE("an STL file gives its surface, as text or binary") {
  const Scratch scratch(World::alone());
  const std::string text =
      "\xef\xbb\xbfSOLID a vertex\r\nfacet normal 0 0 0\r\n outer loop\r\n vertex 0 0 0\r\n vertex "
      "3 0 0\r\n vertex 0 +6e0 0\r\n endloop\r\nendfacet\r\n\r\n"
      "facet normal 9 9 9\r\n outer loop\r\n vertex -0 0 0\r\n vertex 0 0 3\r\n vertex 3 0 0\r\n "
      "endloop\r\nendfacet\r\nendsolid";
  std::string binary = "solid" + std::string(75, ' ') + bytes_in(from_vector<uint32_t>({2}, {1}));
  binary += bytes_in(from_vector<float>({0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 6, 0}, {12})) + "  ";
  binary += bytes_in(from_vector<float>({0, 0, 0, 0, 0, 0, 0, 0, 3, 3, 0, 0}, {12})) + "  ";
  scratch.put("a/a_single_solid.stl", "");
  scratch.put("a/part.STL", text);
  scratch.put("b/part.stl", binary);
  scratch.put("c/notes.txt", "");
  const data::Reader reader = data::stl_reader(scratch / "");
  REQUIRE(reader.size() == 2);
  for (const int index : {0, 1}) {
    const data::Sample surface = reader[index];
    CHECK(values_at(surface["stl_coordinates"]) == Values{0, 0, 0, 3, 0, 0, 0, 6, 0, 0, 0, 3});
    CHECK(values_at(surface["stl_faces"]) == Values{0, 1, 2, 0, 3, 1});
    CHECK(values_at(surface["stl_centers"]) == Values{1, 2, 0, 1, 0, 1});
    CHECK(values_at(surface["stl_areas"]) == Values{9, 4.5});
    CHECK(values_at(surface["surface_normals"]) == Values{0, 0, 1, 0, 1, 0});
  }
  CHECK(data::stl_reader(scratch / "", {{"stl_areas"}})[0].fields.size() == 1);
  scratch.put("a/part.STL", text.substr(0, text.find("facet normal 9")));
  scratch.put("b/part.stl", binary.substr(0, 150));
  for (const int index : {0, 1}) EXPECT_ERROR(reader[index], "part.", "truncated");
  scratch.put("a/part.STL", "solid\nvertex 1,5 0 0");
  EXPECT_ERROR(reader[0], "line 2", "1,5");
}

}  // namespace
}  // namespace shardtensor::test
