// io_program copy LIST [raw]: loads each line's file and member, sharded along its first or last
//   dimension, and saves that under the line's third word. The words are between tabs.
// io_program samples PATH FORMAT: prints the field "x" of each sample, in a window of 3 rows.
// io_program steps PATH DIMENSION [FIELD...]: prints each sample of a NetCDF reader as a line of
//   JSON, after reading "u" and "v" sharded.
// io_program keep_saving PATH: saves checkpoints for ever, and prints each one's number.
// io_program check PATH: prints the number of the checkpoint, if all its values are right.
// io_program list PATH: prints each name in a checkpoint, with its dtype and values.
// io_program save_and_read: saves and reads files in "out", and marks each step for strace.
// io_program leave_pending HOW PATH: starts to save checkpoint 1, and does not wait for it.
// io_program weights (HOW FROM TO)...: loads safetensors and saves them again, through a "state" of
//   the file's own tensors, or through a model whose dtype is HOW, "bfloat16" or "float32".
// io_program print LIST: each line has a .npy file and the PrintOptions. Prints the array as a
//   Tensor and as a ShardTensor, each followed by a semicolon.

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <shardtensor/io.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <sstream>

namespace st = shardtensor;

namespace {

void copy_listed(const st::World& world, const std::string& list, bool raw) {
  const st::DeviceMesh mesh(world, {-1});
  std::ifstream lines(list);
  int turn = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, '\t');
    const st::ReadOptions options = {.member = words[1], .raw = raw};
    const bool is_scalar = st::load(words[0], mesh, {st::Replicate()}, options).ndim() == 0;
    st::save(words[2], st::load(words[0], mesh,
                                {is_scalar ? st::Replicate() : st::Shard(-(++turn % 2))}, options));
  }
}

void print_samples(const std::string& path, const std::string& format) {
  const auto open = format == "npz"  ? st::data::numpy_reader
                    : format == "h5" ? st::data::hdf5_reader
                                     : st::data::zarr_reader;
  const st::data::Reader reader = open(path, {.subsampling = {3, {"x"}}}, {});
  for (int64_t index = 0; index < reader.size(); ++index) {
    for (const int16_t value : reader[index]["x"].plain().to_vector<int16_t>())
      std::cout << value << ' ';
  }
}

void print_netcdf_steps(const st::World& world, const std::vector<std::string>& words) {
  const st::data::Reader reader = st::data::netcdf_reader(
      words.at(2), words.at(3), {.fields = {words.begin() + 4, words.end()}},
      {.mesh = st::DeviceMesh(world, {-1}),
       .placements = {{"u", {st::Shard(0)}}, {"v", {st::Shard(0)}}}});
  for (int64_t index = 0; index < reader.size(); ++index) {
    const auto [fields, metadata] = reader[index];
    std::ostringstream line;
    line << R"({"file": ")" << metadata.at("source_filename").text() << R"(", "step": )"
         << metadata.at("sample_index").number<int>();
    if (metadata.contains("left_out"))
      line << R"(, "left_out": ")" << metadata.at("left_out")[0].text() << '"';
    for (const auto& [name, field] : fields) {
      const st::Tensor values = field.tensor().full_tensor().astype(st::DType::kFloat64);
      line << ", \"" << name << "\": [" << absl::StrJoin(values.to_vector<double>(), ", ") << ']';
    }
    if (world.rank() == 0) std::cout << line.str() << "}\n";
  }
}

st::ShardTensor field_at(const st::DeviceMesh& mesh, int64_t number) {
  return st::arange(st::ShardSpec(mesh, {700, 900}, {st::Shard(0)}), {.start = number});
}

// These are enough for a checkpoint to pack them.
st::nn::StateDict many_tensors_at(const st::DeviceMesh& mesh, int64_t number) {
  const st::ShardTensor tensor = st::full(st::ShardSpec(mesh, {5}, {st::Shard(0)}), number);
  const st::ShardTensor of_last_rank =
      tensor.redistribute(st::ShardSpec(mesh, {5}, {st::Shard(0)}, {{0, 0, 5}}));
  st::nn::StateDict state = {{"last", of_last_rank}};
  for (int index = 0; index < 256; ++index) state[std::to_string(index)] = tensor;
  return state;
}

void keep_saving(const st::World& world, const std::string& path) {
  const st::DeviceMesh mesh(world, {-1});
  int64_t number = st::CheckpointReader::exists(world, path)
                       ? st::CheckpointReader(world, path).scalar<int64_t>("number")
                       : 0;
  while (true) {
    st::CheckpointWriter saving(world);
    saving.add("field", field_at(mesh, ++number));
    saving.add("number", number);
    if (number % 3 == 0) saving.add("many", many_tensors_at(mesh, number));
    number % 2 == 0 ? saving.save(path) : saving.start_save(path).wait();
    if (world.rank() == 0) std::cout << number << '\n' << std::flush;
  }
}

void check(const st::World& world, const std::string& path) {
  const st::DeviceMesh mesh(world, {-1});
  const st::CheckpointReader saved(world, path);
  const auto number = saved.scalar<int64_t>("number");
  for (const char* name : {"many.0", "many.last"}) {
    if (number % 3 == 0 && st::any(saved.tensor(name, mesh, {st::Shard(0)}) != number).item<bool>())
      return;
  }
  if (st::all(saved.tensor("field", mesh, {st::Shard(1)}) == field_at(mesh, number)).item<bool>())
    std::cout << number << '\n';
}

void list_checkpoint(const st::World& world, const std::string& path) {
  const st::DeviceMesh mesh(world, {-1});
  const st::CheckpointReader saved(world, path);
  for (const std::string& name : saved.names()) {
    const st::ShardTensor tensor = saved.tensor(name, mesh, {st::Replicate()});
    if (world.rank() == 0)
      std::cout << name << ' ' << to_string(tensor.dtype()) << ' '
                << st::array2string(tensor.local()) << '\n';
  }
}

void save_and_read(const st::World& world) {
  const st::DeviceMesh mesh(world, {-1});
  const st::ShardTensor field = field_at(mesh, 1);
  const auto mark = [](const std::string& step) { std::ifstream("step:" + step).close(); };
  mark("exists");
  st::CheckpointReader::exists(world, "out/run");
  mark("save checkpoint");
  st::CheckpointWriter(world).add("field", field).add("number", 1).save("out/run");
  mark("read checkpoint");
  check(world, "out/run");
  mark("save npy");
  st::save("out/x.npy", field);
  mark("load");
  st::load("out/x.npy", mesh, {st::Shard(0)});
  mark("load_npy");
  st::load_npy("out/x.npy");
  mark("save packed");
  st::CheckpointWriter(world).add("many", many_tensors_at(mesh, 1)).save("out/many");
  mark("save safetensors");
  st::save_safetensors("out/x.safetensors", st::nn::StateDict{{"field", field}});
  mark("load safetensors");
  st::load_safetensors("out/x.safetensors", st::nn::StateDict{{"field", field}});
  mark("end");
}

void copy_state(const st::DeviceMesh& mesh, const std::string& from, const std::string& to) {
  st::nn::StateDict state;
  int turn = 0;
  for (const st::StoredEntry& entry : st::inspect(from)) {
    if (!entry.is_array) continue;
    const st::Placement placement =
        entry.shape.empty() ? st::Replicate() : st::Shard(-(++turn % 2));
    state[entry.name] = st::empty(st::ShardSpec(mesh, entry.shape, {placement}), entry.dtype);
  }
  st::load_safetensors(from, state);
  st::save_safetensors(to, state);
}

void copy_model(const st::DeviceMesh& mesh, st::DType dtype, const std::string& from,
                const std::string& to) {
  namespace nn = st::nn;
  nn::Sequential layers{nn::Conv(mesh, 3, 4, {3, 2}, {}, {.dtype = dtype}),
                        nn::BatchNorm(mesh, 4, {.dtype = dtype}),
                        nn::ConvTranspose(mesh, 4, 5, {2, 2}, {}, {.dtype = dtype}),
                        nn::Linear(mesh, 5, 6, {.dtype = dtype}),
                        nn::MultiheadAttention(mesh, 6, 2, {.dtype = dtype}),
                        nn::MultiheadAttention(mesh, 6, 2, {.dtype = dtype, .key_width = 4})};
  const nn::DataParallel model(layers, mesh, {.shard_parameters = true});
  st::load_safetensors(from, model, {.convert_dtypes = dtype != st::DType::kBFloat16});
  st::save_safetensors(to, model);
}

void copy_weights(const st::World& world, const std::vector<std::string>& words) {
  const st::DeviceMesh mesh(world, {-1});
  for (size_t at = 2; at + 2 < words.size(); at += 3) {
    if (words[at] == "state") {
      copy_state(mesh, words[at + 1], words[at + 2]);
    } else {
      copy_model(mesh, words[at] == "bfloat16" ? st::DType::kBFloat16 : st::DType::kFloat32,
                 words[at + 1], words[at + 2]);
    }
  }
}

void print_listed(const st::World& world, const std::string& list) {
  const st::DeviceMesh mesh(world, {-1});
  std::ifstream lines(list);
  std::string path;
  st::PrintOptions options;
  for (int turn = 0; lines >> path >> options.precision >> options.threshold >>
                     options.edge_items >> options.line_width >> options.suppress_small;
       ++turn) {
    const st::Tensor whole = st::load_npy(path);
    const st::Placement placement =
        whole.ndim() == 0 ? st::Replicate() : st::Shard(turn % whole.ndim());
    const std::string text =
        st::array2string(st::scatter_tensor(whole, 0, mesh, {placement}), options);
    if (world.rank() == 0) std::cout << st::array2string(whole, options) << ';' << text << ';';
  }
}

// This is made before the world, and so is destroyed after MPI is finalised.
st::PendingSave static_save;

void leave_pending(const st::World& world, const std::string& how, const std::string& path) {
  st::PendingSave local_save;
  (how == "static" ? static_save : local_save) =
      st::CheckpointWriter(world)
          .add("field", field_at(st::DeviceMesh(world, {-1}), 1))
          .add("number", 1)
          .start_save(path);
  if (how == "blocked") std::ofstream(path) << "in the way";
  if (how == "exit" || how == "blocked") std::exit(0);
  if (how == "fork" && fork() != 0) wait(nullptr);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  if (words.at(1) == "copy")
    copy_listed(st::World::init(argc, argv), words.at(2), words.back() == "raw");
  if (words[1] == "save_and_read") save_and_read(st::World::init(argc, argv));
  if (words[1] == "leave_pending")
    leave_pending(st::World::init(argc, argv), words.at(2), words.at(3));
  if (words[1] == "keep_saving")
    st::run_ranks(3, [&](st::World& world) { keep_saving(world, words.at(2)); });
  if (words[1] == "weights") copy_weights(st::World::init(argc, argv), words);
  if (words[1] == "print") print_listed(st::World::init(argc, argv), words.at(2));
  if (words[1] == "steps") print_netcdf_steps(st::World::init(argc, argv), words);
  if (words[1] == "samples") print_samples(words.at(2), words.at(3));
  if (words[1] == "list") list_checkpoint(st::World::init(argc, argv), words.at(2));
  if (words[1] == "check") check(st::World::alone(), words.at(2));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
