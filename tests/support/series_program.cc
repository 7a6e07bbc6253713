// series_program samples FOLDER: writes data sets and series of every kind, for other tools to
// read. series_program blocks FOLDER: writes a grid for ParaView from a mesh of 2x3 ranks.
// series_program append PATH RANKS STEPS [HOW]: appends steps on ranks that are threads, up to the
//   time STEPS, and prints each time once it is committed. HOW is "background", "overwrite", or the
//   time to resume after. By default it resumes after the last step.
// series_program fill PATH: appends large steps until one fails, frees "ballast", and adds one
// more. series_program exit PATH: calls exit while a step is being written in the background.

#include <shardtensor/io.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace st = shardtensor;

namespace {

constexpr const char* kOdd = "a \"b\" <c> & 'd'/é温";

// On 3 ranks the cuts along `dim` are uneven, and the middle shard is empty.
st::ShardTensor counting(const st::DeviceMesh& mesh, const st::Shape& shape, int dim,
                         int64_t start = 0, st::DType dtype = st::DType::kFloat64) {
  std::vector<std::vector<int64_t>> cuts(shape.size());
  if (mesh.size() == 3) cuts[dim] = {shape[dim] / 3, 0, shape[dim] - shape[dim] / 3};
  return st::astype(
      st::arange(st::ShardSpec(mesh, shape, {st::Shard(dim)}, cuts), {.start = start}), dtype);
}

st::Attributes odd_attributes() {
  return {{kOdd, kOdd},
          {"count", 3},
          {"flag", true},
          {"huge", UINT64_MAX},
          {"lines", "1\n2\t]]>"},
          {"names", {"x", kOdd}},
          {"range", std::vector{0.1, 2.0}},
          {"rows", {{1, 2}, {3, 4}}}};
}

void write_data_sets(const st::DeviceMesh& mesh, const std::string& folder) {
  const st::ShardTensor u = counting(mesh, {4, 5}, 1);
  st::save(folder + "/plain.zarr", u);
  st::save(folder + "/lone.zarr", u,
           {.chunks = {3, 2},
            .dimensions = {"y", kOdd},
            .attributes = odd_attributes(),
            .coordinates = {{kOdd, counting(mesh, {5}, 0, 10), {}, {{"units", "m"}}},
                            {"height", counting(mesh, {4, 5}, 0, 100)}}});
  st::save(folder + "/several.zarr",
           {{kOdd, u},
            {"../up", counting(mesh, {4, 2}, 0, 0, st::DType::kBFloat16)},
            {"gaps", u, {}, {{"_FillValue", 7.0}}},
            {"none", counting(mesh, {0}, 0)},
            {"total", st::sum(u)}},
           {.attributes = odd_attributes()});
  st::save(folder + "/grown.zarr", {{"u", u, {"y", "x"}}, {"v", u}}, {.attributes = {{"n", 1}}});
  st::save(folder + "/grown.zarr/x", counting(mesh, {5}, 0, 10), {.dimensions = {"x"}});
  st::save(folder + "/grown.zarr/w", counting(mesh, {4, 7}, 0));
  st::save(folder + "/grown.zarr/u", 2 * u, {.dimensions = {"y", "x"}});
  st::save(folder + "/grown.zarr/inner", {{"p", u}});
  // The test has made this group with xarray.
  st::save(folder + "/theirs.zarr/added", u, {.dimensions = {"y", "x"}});
}

void write_series(const st::DeviceMesh& mesh, const std::string& prefix,
                  const std::string& ending) {
  const auto open = [&](const char* name, const st::SeriesOptions& options) {
    return st::SeriesWriter(mesh, prefix + name + ending, options);
  };
  st::SeriesWriter line = open("line", {.origin = {-1}, .spacing = {0.5}, .cell_fields = {"c"}});
  st::SeriesWriter plane =
      open("plane <&\"é>", {.dimensions = {"y", "x"},
                            .origin = {10, 20},
                            .spacing = {2, 0.1},
                            .cell_fields = {"p"},
                            .attributes = odd_attributes(),
                            .time_attributes = {{"units", "days since 2000-01-01"}},
                            .background = true});
  st::SeriesWriter box = open("box", {.spacing = {1, 2, 3}, .cell_fields = {"stress"}});
  st::SeriesWriter sheet = open("sheet", {});
  st::SeriesWriter swarm = open("swarm", {.dimensions = {"particle"}, .positions = "position"});
  for (int64_t step = 0; step < 3; ++step) {
    const double time = 0.5 * static_cast<double>(step);
    const int64_t start = 1000 * step;
    // With default cuts, the last of 3 ranks has only the last node.
    line.append(time,
                {{"n", st::arange(st::ShardSpec(mesh, {5}, {st::Shard(0)}), {.start = start})},
                 {"c", counting(mesh, {4}, 0, start, st::DType::kFloat16)}});
    const st::ShardTensor u = counting(mesh, {4, 7}, static_cast<int>(step % 2), start);
    plane.append(time, {{kOdd, u, {}, {{"units", kOdd}}},
                        {"p", counting(mesh, {3, 6}, 1, start, st::DType::kInt16)},
                        {"wind", counting(mesh, {4, 7, 2}, 2, start, st::DType::kFloat32)},
                        {"odd", u > start + 9},
                        {"total", st::sum(u)}});
    box.append(time, {{"velocity", counting(mesh, {3, 4, 5, 3}, static_cast<int>(step), start)},
                      {"stress", counting(mesh, {2, 3, 4, 3, 3}, 1, start)}});
    sheet.append(time, {{"u", counting(mesh, {1, 6}, static_cast<int>(step % 2), start)}});
    const int64_t count = ending == ".zarr" ? 7 : std::array{7, 0, 2}[step];
    swarm.append(time, {{"id", counting(mesh, {count}, 0, start, st::DType::kInt64)},
                        {"position", counting(mesh, {count, 2}, 0, start)},
                        {kOdd, counting(mesh, {count, 3}, 1, start, st::DType::kUInt32)}});
  }
}

void write_samples(const st::World& world, const std::string& folder) {
  const st::DeviceMesh mesh(world, {-1});
  write_data_sets(mesh, folder);
  for (const char* ending : {".zarr", ".pvd"}) write_series(mesh, folder + "/", ending);
}

// Blocks meet at corners, and one field has replicas.
void write_blocks(const st::World& world, const std::string& folder) {
  const st::DeviceMesh mesh(world, {2, 3});
  const auto field = [&](const st::Shape& shape, st::Placement first, st::Placement second) {
    return st::arange(st::ShardSpec(mesh, shape, {first, second}));
  };
  st::SeriesWriter(mesh, folder + "/blocks.pvd", {.cell_fields = {"c"}})
      .append(0, {{"r", field({6, 8}, st::Replicate(), st::Shard(0))},
                  {"c", field({5, 7}, st::Shard(1), st::Shard(0))},
                  {"n", field({6, 8}, st::Shard(0), st::Shard(1))}});
}

std::vector<st::NamedArray> fields_at(const st::DeviceMesh& mesh, int64_t time, int64_t rows = 6) {
  return {{"u", counting(mesh, {rows, 8}, 0, time)}, {"v", counting(mesh, {rows, 8}, 1, -time)}};
}

void keep_appending(const st::World& world, const std::string& path, int64_t steps,
                    const std::string& how) {
  const st::DeviceMesh mesh(world, {-1});
  st::SeriesOptions options = {
      .chunks = {4, 8}, .overwrite = how == "overwrite", .background = how == "background"};
  if (!options.overwrite)
    options.resume_after = how.empty() || options.background ? HUGE_VAL : std::stod(how);
  st::SeriesWriter series(mesh, path, options);
  for (int64_t time = std::ssize(series.times()); time < steps; ++time) {
    // This marks the step for strace.
    if (world.rank() == 0) std::ifstream("step:" + std::to_string(time)).close();
    series.append(static_cast<double>(time), fields_at(mesh, time));
    if (world.rank() == 0 && !series.times().empty())
      std::cout << series.times().back() << '\n' << std::flush;
  }
}

void fill_disk(const st::World& world, const std::string& path) {
  const st::DeviceMesh mesh(world, {-1});
  st::SeriesWriter series(mesh, path, {.zstd_level = 0});
  int64_t time = 0;
  try {
    for (; time < 1000; ++time)
      series.append(static_cast<double>(time), fields_at(mesh, time, 600));
  } catch (const st::Error& error) {
    std::cout << std::string(error.what()) + "\n";
  }
  world.agree(
      [&] { std::filesystem::remove(std::filesystem::path(path).replace_filename("ballast")); });
  series.append(static_cast<double>(time), fields_at(mesh, time, 600));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const std::string& command = words.at(1);
  const std::string& path = words.at(2);
  if (command == "samples") {
    write_samples(st::World::init(argc, argv), path);
  } else if (command == "blocks") {
    st::run_ranks(6, [&](st::World& world) { write_blocks(world, path); });
  } else if (command == "append") {
    st::run_ranks(std::stoi(words.at(3)), [&](st::World& world) {
      keep_appending(world, path, std::stoll(words.at(4)), argc > 5 ? words[5] : "");
    });
  } else if (command == "fill") {
    st::run_ranks(3, [&](st::World& world) { fill_disk(world, path); });
  } else {
    const st::DeviceMesh mesh(st::World::init(argc, argv), {-1});
    st::SeriesWriter series(mesh, path, {.background = true});
    series.append(0, fields_at(mesh, 0));
    std::exit(0);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
