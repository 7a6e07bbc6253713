#include <shardtensor/io.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/compression.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

std::vector<NamedArray> series_fields_at(const DeviceMesh& mesh, double time) {
  return {{"u", along(mesh, {time, time + 1})}, {"v", along(mesh, {-time, 0})}};
}

void append_series_times(const DeviceMesh& mesh, const std::string& path, const Values& times,
                         const SeriesOptions& options = {}) {
  SeriesWriter series(mesh, path, options);
  for (const double time : times) series.append(time, series_fields_at(mesh, time));
}

Values stored_series_times(const DeviceMesh& mesh, const std::string& path) {
  return SeriesWriter(mesh, path, {.resume_after = HUGE_VAL}).times();
}

std::vector<std::string> series_names_in_this_build() {
  if (!internal::has_part(OptionalPart::kZarr)) return {"run.pvd"};
  return {"run.pvd", "run.zarr"};
}

TEST_CASE("a series drops steps only when told to, and a resumed one has no duplicates",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const DeviceMesh pair = DeviceMesh::from_ranks(world, {2}, {2, 1}, on_backend());
    for (const std::string& name : series_names_in_this_build()) {
      const std::string path = scratch / name;
      append_series_times(mesh, path, {0, 0.1, 0.1 + 0.2, 0.4}, {.resume_after = 7});
      EXPECT_ERROR(SeriesWriter(mesh, path), name, "already has 4 steps", "resume_after");
      // Nothing is dropped until a step has been accepted.
      append_series_times(mesh, path, {}, {.overwrite = true});
      EXPECT_ERROR(
          SeriesWriter(mesh, path, {.resume_after = 0}).append(1, {{"u", along(mesh, {1})}}),
          "earlier steps");
      EXPECT_EQ(stored_series_times(mesh, path), {0, 0.1, 0.1 + 0.2, 0.4});

      append_series_times(pair, path, {0.3, 0.35}, {.resume_after = 0.3, .background = true});
      EXPECT_EQ(stored_series_times(mesh, path), {0, 0.1, 0.1 + 0.2, 0.35});
      append_series_times(mesh, path, {2}, {.zstd_level = 0, .resume_after = 0.05});
      EXPECT_EQ(stored_series_times(mesh, path), {0, 2});
      EXPECT(!std::filesystem::exists(scratch /
                                      (name == "run.pvd" ? "run_vtk/000002" : "run.zarr/u/c/2")));
      if (name == "run.zarr")
        EXPECT_EQ(values_in(load(path, mesh, {Shard(1)}, {"u"})), {0, 1, 2, 3});

      SeriesWriter(mesh, path, {.overwrite = true}).append(-1, {{"w", along(mesh, {5, 6, 7})}});
      EXPECT_EQ(stored_series_times(mesh, path), {-1});
      if (name == "run.zarr") EXPECT_EQ(values_in(load(path, mesh, {Shard(1)})), {5, 6, 7});
    }
  });
}

TEST_CASE("a step that does not fit its series is refused on every rank", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const DeviceMesh other(world, {2}, on_backend());
    const ShardTensor u = along(mesh, {1, 2});
    for (const std::string& name : series_names_in_this_build()) {
      const std::string path = scratch / name;
      {
        SeriesWriter series(mesh, path, {.background = true});
        series.append(1, {{"u", u}, {"v", u}});
        EXPECT_ERROR(SeriesWriter(mesh, path, {.overwrite = true}), name, "being written");
        EXPECT_ERROR(series.append(2, {{"u", u}}), name, "earlier steps have \"v\" as float32 [2]");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v", u}, {"w", u}}), "cannot have \"w\"");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v", along(mesh, {1})}}), "[1]", "[2]");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v", astype(u, DType::kInt8)}}), "int8",
                     "float32");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"u", u}}), "two arrays");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v"}}), "undefined");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v", along(other, {1, 2})}}), "redistribute");
        EXPECT_ERROR(series.append(2, {}), "no fields");
        EXPECT_ERROR(series.append(1, {{"u", u}, {"v", u}}), "already has a step at time 1");
        EXPECT_ERROR(series.append(NAN, {{"u", u}, {"v", u}}), "finite");
        EXPECT_ERROR(series.append(2 + world.rank(), {{"u", u}, {"v", u}}), "time 2", "time 3");
        EXPECT_ERROR(series.append(2, {{"u", u}, {"v", u + world.rank()}}), "differently");
        series.append(2, {{"v", u}, {"u", u}});
        EXPECT_EQ(series.times(), {1});
        series.wait();
        EXPECT_EQ(series.times(), {1, 2});
      }
      EXPECT_ERROR(append_series_times(mesh, path, {3}, {.spacing = {2}, .resume_after = 2}),
                   "the spacing 2");
      EXPECT_ERROR(
          append_series_times(mesh, path, {3},
                              {.time_attributes = {{"units", "hours"}}, .resume_after = 2}),
          "the units \"hours\"");
    }
  });
}

TEST_CASE("a series refuses what its format cannot hold, and other people's files") {
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  const ShardTensor u = along(mesh, {1, 2});
  const auto start = [&](const std::string& name, const SeriesOptions& options,
                         const std::vector<NamedArray>& fields) {
    SeriesWriter(mesh, scratch / name, options).append(0, fields);
  };
  EXPECT_ERROR(start("a.vtk", {}, {{"u", u}}), ".zarr", ".pvd");
  EXPECT_ERROR(start("a.pvd", {.spacing = {0}}, {{"u", u}}), "spacings other than 0");
  EXPECT_ERROR(start("a.pvd", {.spacing = {-1}}, {{"u", u}}), "negative spacing");
  EXPECT_ERROR(start("a.pvd", {.origin = {0, 0}}, {{"u", u}}), "grid of 2 dimensions");
  EXPECT_ERROR(start("a.pvd", {.cell_fields = {"p"}}, {{"u", u}}), "lacks the field \"p\"");
  EXPECT_ERROR(start("a.pvd", {.cell_fields = {"p"}}, {{"u", u}, {"p", u}}), "one more node");
  EXPECT_ERROR(start("a.pvd", {.positions = "u"}, {{"u", u}}), "[count, 1 to 3]");
  EXPECT_ERROR(start("a.pvd", {.positions = "x"}, {{"x", reshape(u, {1, 2})}, {"u", u}}),
               "a row for each");
  EXPECT_ERROR(start("a.pvd", {.coordinates = {{"x", u}}}, {{"u", u}}), "coordinates");
  EXPECT_ERROR(start("a.pvd", {.resume_after = 0, .overwrite = true}, {{"u", u}}), "both");
  EXPECT_ERROR(start("a.pvd", {}, {{"u", astype(u, DType::kComplex64)}}), "complex");
  EXPECT_ERROR(start("a.pvd", {}, {{"u", reshape(u, {1, 1, 1, 2})}}), "4 dimensions");
  EXPECT_ERROR(start("a.pvd", {}, {{"u", along(mesh, {})}}), "empty");
  EXPECT_ERROR(start("a.pvd", {}, {{"u", sum(u)}}), "no field that lies on its grid");
  EXPECT_ERROR(start("a.pvd", {}, {{"u\x01", u}}), "control characters");
  EXPECT(std::filesystem::is_empty(scratch / ""));

  start("a.pvd", {}, {{"u", u}});
  scratch.put("a_vtk/000000/notes", "text");
  start("a.pvd", {.overwrite = true}, {{"u", u}});
  EXPECT_EQ(scratch.get("a_vtk/000000/notes"), "text");
  std::filesystem::rename(scratch / "a.pvd", scratch / "b.pvd");
  EXPECT_ERROR(start("a.pvd", {}, {{"u", u}}), "a_vtk", "has files already");
  EXPECT_ERROR(start("b.pvd", {.overwrite = true}, {{"u", u}}), "renamed");

  if (!internal::has_part(OptionalPart::kZarr)) {
    EXPECT_ERROR(start("a.zarr", {}, {{"u", u}}), "SHARDTENSOR_ZARR");
    return;
  }
  EXPECT_ERROR(start("a.zarr", {}, {{"time", u}}), "\"time\"");
  EXPECT_ERROR(start("a.zarr", {.dimensions = {"time", "x"}}, {{"u", u}}), "names the time");
  EXPECT_ERROR(start("a.zarr", {.dimensions = {"y", "x"}}, {{"u", u}}), "no array has so many");
  start("south.zarr", {.dimensions = {"lat"}, .origin = {90}, .spacing = {-8}}, {{"u", u}});
  EXPECT_EQ(values_in(load(scratch / "south.zarr", mesh, {Shard(0)}, {"lat"})), {90, 82});
  EXPECT_ERROR(start("a.zarr", {.chunks = {1, 1}}, {{"u", u}}), "chunks [1, 1]");
  save(scratch / "saved.zarr", u);
  EXPECT_ERROR(start("saved.zarr", {.overwrite = true}, {{"u", u}}), "is not a series");
  start("a.zarr", {}, {{"u", u}});
  EXPECT_ERROR(save(scratch / "a.zarr", u), "is not an array");
  EXPECT_ERROR(save(scratch / "a.zarr/w", u), "which is a series");
  scratch.put("a.zarr/notes", "text");
  EXPECT_ERROR(start("a.zarr", {.overwrite = true}, {{"u", u}}), "also holds \"notes\"");
}

TEST_CASE("a step whose commit was cut short is neither loaded nor listed", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "run.zarr";
    append_series_times(mesh, path, {10, 20});
    const std::string group = scratch.get("run.zarr/zarr.json");
    const std::string v = scratch.get("run.zarr/v/zarr.json");
    append_series_times(mesh, path, {30}, {.resume_after = 20});
    scratch.put("run.zarr/zarr.json", group);
    scratch.put("run.zarr/v/zarr.json", v);
    for (const StoredEntry& entry : inspect(path)) EXPECT(!entry.is_array || entry.shape[0] == 2);
    EXPECT_EQ(inspect(path + "/u")[0].shape, {2, 2});
    const data::Reader reader = data::zarr_reader(path);
    EXPECT_EQ(reader.size(), 2);
    EXPECT_EQ(values_at(reader[1]["v"]), {-20, 0});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"time"})), {10, 20});
    EXPECT_EQ(values_in(load(path + "/u", mesh, {Shard(0)})), {10, 11, 20, 21});
    append_series_times(mesh, path, {25}, {.resume_after = 40});
    EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"u", {}, Box{{2, 0}, {1, 2}}})), {25, 26});
  });
}

TEST_CASE("a failure in the background is thrown on every rank, and the step can be repeated",
          "[ranks]") {
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const std::string& name : series_names_in_this_build()) {
      SeriesWriter series(mesh, scratch / name, {.background = true});
      series.append(0, series_fields_at(mesh, 0));
      series.wait();
      scratch.put(name == "run.pvd" ? "run_vtk/000001/0.vti" : "run.zarr/v/c/1/0", "in the way");
      series.append(1, series_fields_at(mesh, 1));
      EXPECT_ERROR(series.wait(), name, "at time 1", "cannot be written");
      const std::vector<NamedArray> fields = series_fields_at(mesh, 1);
      series.append(1, fields);
      fields[0].values += 100;
      series.wait();
      EXPECT_EQ(series.times(), {0, 1});
      if (name == "run.zarr")
        EXPECT_EQ(values_in(load(scratch / name, mesh, {Shard(0)}, {"u"})), {0, 1, 1, 2});
    }
  });
}

TEST_CASE("a series stays whole if the step that would replace it cannot be written") {
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  const ShardTensor large = uniform(ShardSpec(mesh, {1 << 16}, {Shard(0)}));
  for (const std::string& name : series_names_in_this_build()) {
    append_series_times(mesh, scratch / name, {1, 2});
    const std::string first = name == "run.pvd" ? "run_vtk/000000/0.vti" : "run.zarr/u/c/0/0";
    const std::string before = scratch.get(first);
    with_file_size_limit(scratch, 1 << 16, [&] {
      EXPECT_ERROR(
          SeriesWriter(mesh, scratch / name, {.overwrite = true}).append(0, {{"u", large}}),
          "cannot be written");
    });
    EXPECT_EQ(stored_series_times(mesh, scratch / name), {1, 2});
    EXPECT(scratch.get(first) == before);
  }
  SeriesWriter(mesh, scratch / "run.pvd", {.overwrite = true}).append(0, {{"u", large}});
  EXPECT_EQ(internal::Folder(scratch / "run_vtk").names_in(""), {"000000", "fields.txt"});
}

TEST_CASE("a series goes on past its first chunk of times, and past its spare slots") {
  const Scratch scratch(World::alone());
  const DeviceMesh mesh(World::alone(), {1});
  Values times(35);
  std::iota(times.begin(), times.end(), 0.1);
  append_series_times(mesh, scratch / "run.pvd", times);
  EXPECT_EQ(stored_series_times(mesh, scratch / "run.pvd"), times);
  if (skips_without(OptionalPart::kZarr)) return;

  // A field with no elements has no chunks, so the first 1023 steps need only their metadata.
  const std::string path = scratch / "run.zarr";
  const std::vector<NamedArray> fields = {{"u", along(mesh, {})}};
  SeriesWriter(mesh, path).append(0, fields);
  for (const char* name :
       {"run.zarr/zarr.json", "run.zarr/u/zarr.json", "run.zarr/time/zarr.json"}) {
    std::string text = scratch.get(name);
    for (size_t at = 0; (at = text.find("\"shape\"", at)) != std::string::npos; ++at)
      text.replace(text.find('1', at), 1, "1023");
    scratch.put(name, text);
  }
  times.resize(1026);
  std::iota(times.begin(), times.end(), 0.1);
  const std::vector<std::byte> chunk =
      internal::packed_chunk(std::as_bytes(std::span(times).first(1024)), 0);
  scratch.put("run.zarr/time/c/0", {reinterpret_cast<const char*>(chunk.data()), chunk.size()});
  {
    SeriesWriter series(mesh, path, {.resume_after = HUGE_VAL});
    for (const double time : std::span(times).last(3)) series.append(time, fields);
  }
  EXPECT_EQ(values_in(load(path, mesh, {Shard(0)}, {"time"})), times);
  SeriesWriter(mesh, path, {.resume_after = 2}).append(5, fields);
  EXPECT_EQ(stored_series_times(mesh, path), {0.1, 1.1, 5});
  EXPECT(!std::filesystem::exists(path + "/time/c/1"));
}

TEST_CASE("only the nodes between pieces travel when a grid is written", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor u = zeros(ShardSpec(mesh, {30, 20}, {Shard(0)}));
    SeriesWriter series(mesh, scratch / "run.pvd");
    EXPECT_EQ(received_in(world, [&] { series.append(0, {{"u", u}}); }),
              world.rank() < 2 ? 20 * 8 : 0);
  });
}

TEST_CASE("a Zarr series resumes with any field, but not once another program has changed it") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1});
    const ShardTensor u = along(mesh, {1, 2, 3});
    const auto append = [&](double time) {
      SeriesWriter series(mesh, scratch / "a.zarr", {.resume_after = HUGE_VAL});
      series.append(time,
                    {{"u", u, {}, {{"_FillValue", -1.0}}}, {"h", astype(u, DType::kBFloat16)}});
      return series.times().size();
    };
    append(0);
    EXPECT_EQ(append(1), size_t{2});
    std::ofstream(scratch / "a.zarr/u/zarr.json", std::ios::app) << " ";
    EXPECT_ERROR(append(2), "\"u\"", "another program has changed");
  });
}

TEST_CASE("convert does not replace a data set that has a member named as a lone array is") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1}, [](World& world) {
    const Scratch scratch(world);
    const ShardTensor u = along(DeviceMesh(world, {-1}), {1, 2, 3});
    save(scratch / "set.zarr", {{"data", u}, {"labels", u}});
    save(scratch / "u.npy", u);
    EXPECT_ERROR(convert(world, scratch / "u.npy", scratch / "set.zarr"), "would delete");
    EXPECT_EQ(inspect(scratch / "set.zarr").size(), size_t{3});
  });
}

}  // namespace
}  // namespace shardtensor::test
