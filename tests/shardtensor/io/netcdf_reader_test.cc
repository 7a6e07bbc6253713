#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NETCDF && SHARDTENSOR_WITH_HDF5

#include <netcdf.h>

#include <numeric>

#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

// Writes `steps` times from `first` on. At the time t, u[x] is 10 t + x, and v[x] is half of that.
// v is packed, and has time as its last dimension where the format allows.
void put_netcdf_steps(const std::string& path, int format, int first, size_t steps,
                      const std::string& units = "days since 2000-01-01") {
  constexpr size_t kPoints = 5;
  const auto ok = [](int status) { EXPECT_EQ(status, NC_NOERR); };
  int file = 0;
  int time = 0;
  int x = 0;
  ok(nc_create(path.c_str(), NC_CLOBBER | format, &file));
  const bool is_time_last = format != 0;
  ok(nc_def_dim(file, "time", is_time_last ? steps : NC_UNLIMITED, &time));
  ok(nc_def_dim(file, "x", kPoints, &x));
  const auto define = [&](const char* name, nc_type type, const std::vector<int>& dims) {
    int variable = 0;
    ok(nc_def_var(file, name, type, static_cast<int>(dims.size()), dims.data(), &variable));
    return variable;
  };
  const int times = define("time", NC_INT, {time});
  const int u = define("u", NC_FLOAT, {time, x});
  const int v = define("v", NC_SHORT, is_time_last ? std::vector{x, time} : std::vector{time, x});
  const int depth = define("depth", NC_INT, {x});
  define("label", NC_CHAR, {time, x});
  const double half = 0.5;
  ok(nc_put_att_double(file, v, "scale_factor", NC_DOUBLE, 1, &half));
  ok(nc_put_att_text(file, times, "units", units.size(), units.data()));
  ok(nc_enddef(file));
  for (size_t point = 0; point < kPoints; ++point) {
    const int number = static_cast<int>(point);
    ok(nc_put_var1_int(file, depth, &point, &number));
    for (size_t step = 0; step < steps; ++step) {
      const int now = first + static_cast<int>(step);
      const int value = 10 * now + number;
      const std::array<size_t, 2> index = {step, point};
      const std::array<size_t, 2> reversed = {point, step};
      ok(nc_put_var1_int(file, times, &step, &now));
      ok(nc_put_var1_int(file, u, index.data(), &value));
      ok(nc_put_var1_int(file, v, is_time_last ? reversed.data() : index.data(), &value));
    }
  }
  ok(nc_close(file));
}

TEST_CASE("NetCDF files of all formats give samples along a named dimension", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    scratch.once([&] {
      put_netcdf_steps(scratch / "a.nc", 0, 0, 2);
      put_netcdf_steps(scratch / "b.nc", 0, 2, 0);
      put_netcdf_steps(scratch / "c.nc", NC_NETCDF4, 2, 3);
      put_netcdf_steps(scratch / "d.nc", NC_64BIT_DATA, 5, 1);
    });
    const DeviceMesh mesh(world, {-1}, on_backend());
    const data::Reader reader =
        data::netcdf_reader(scratch / "", "time", {.fields = {"u", "v", "time", "depth"}},
                            {.mesh = mesh, .placements = {{"u", {Shard(0)}}, {"v", {Shard(0)}}}});
    EXPECT_EQ(reader.size(), 6);
    for (int index = 0; index < reader.size(); ++index) {
      const data::Sample sample = reader[index];
      Values expected(5);
      std::iota(expected.begin(), expected.end(), 10 * index);
      EXPECT_EQ(values_at(sample["u"]), expected);
      for (double& value : expected) value /= 2;
      EXPECT_EQ(values_at(sample["v"]), expected);
      EXPECT_EQ(values_at(sample["time"]), {1.0 * index});
      EXPECT_EQ(values_at(sample["depth"]), {0, 1, 2, 3, 4});
    }

    const data::Sample sample = data::netcdf_reader(scratch / "", "time")[3];
    EXPECT(sample.fields.size() == 2 && sample.fields.contains("u") && sample.fields.contains("v"));
    EXPECT_EQ(sample.metadata.at("left_out")[0].text(), "label");
    EXPECT_EQ(sample.metadata.at("source_filename").text(), "c.nc");
    EXPECT_EQ(sample.metadata.at("sample_index").number<int>(), 1);
    EXPECT_EQ(values_at(data::netcdf_reader(scratch / "a.nc", "x")[4]["u"]), {4, 14});
    EXPECT_ERROR(data::netcdf_reader(scratch / "c.nc", "t"), "dimension \"t\"", "\"time\", \"x\"");
    EXPECT_ERROR(data::netcdf_reader(scratch / "b.nc", "time"), "no samples");
    EXPECT_ERROR(data::netcdf_reader(scratch / "a.nc", "time", {.fields = {"label"}})[0], "label");

    scratch.once([&] { put_netcdf_steps(scratch / "e.nc", 0, 0, 1, "days since 2001-01-01"); });
    EXPECT_EQ(data::netcdf_reader(scratch / "", "time").size(), 7);
    EXPECT_ERROR(data::netcdf_reader(scratch / "", "time", {.fields = {"u", "time"}}), "e.nc",
                 "since 2001", "since 2000");
  });
}

}  // namespace
}  // namespace shardtensor::test

#endif
