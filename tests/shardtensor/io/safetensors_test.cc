#include <filesystem>
#include <fstream>

#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

// Returns a file with a tensor of one byte for each name. The bytes count up from 1.
std::string safetensors_of_names(const std::vector<std::string>& names) {
  std::string header;
  std::string data;
  for (const std::string& name : names) {
    header += (header.empty() ? "{\"" : ",\"") + name +
              R"(":{"dtype":"U8","shape":[],"data_offsets":[)" + std::to_string(data.size()) + "," +
              std::to_string(data.size() + 1) + "]}";
    data += static_cast<char>(data.size() + 1);
  }
  return safetensors_bytes(header + "}", data);
}

// Returns the bytes that the calling thread has read ("rchar") or written ("wchar").
int64_t bytes_of_this_thread(const std::string& counter) {
  std::ifstream lines("/proc/thread-self/io");
  int64_t bytes = 0;
  for (std::string name; lines >> name >> bytes && name != counter + ":";) continue;
  return bytes;
}

TEST_CASE("a state goes through safetensors between any layouts", "[ranks][devices]") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({4}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh grid(world, {2, 2}, {.names = {"x", "y"}, .backend = backend()});
    const DeviceMesh two = DeviceMesh::from_ranks(world, {2}, {3, 1}, on_backend());
    const Values values = {1, 2, 3, 4, 5, 6};
    const ShardTensor ragged =
        sharded(values, ShardSpec(grid, {3, 2}, {Shard(0), Shard(0)}, {{0, 2, 0, 1}, {}}));
    const std::string path = scratch / "a.safetensors";
    save_safetensors(path, nn::StateDict{{"a", ragged},
                                         {"b", transpose(ragged)},
                                         {"c", sum(ragged, 0)},
                                         {"d", sharded(values, ShardSpec(two, {6}, {Shard(0)}))}});
    const nn::StateDict state = {
        {"a", with_halo(zeros(ShardSpec(grid, {3, 2}, {Shard(0), Shard(1)})), {.width = {1, 1}})},
        {"b", zeros(ShardSpec(two, {2, 3}, {Shard(1)}), DType::kBFloat16)},
        {"c", zeros(ShardSpec(grid, {2}, {Partial(), Shard(0)}), DType::kFloat32)},
        {"d", zeros(ShardSpec(grid["y"], {6}, {Shard(0)}), DType::kFloat32)}};
    load_safetensors(path, state, {.convert_dtypes = true});
    EXPECT_EQ(values_in(state.at("a")), values);
    EXPECT_EQ(everywhere(state.at("b")), {1, 3, 5, 2, 4, 6});
    EXPECT_EQ(values_in(state.at("c")), {9, 12});
    EXPECT_EQ(values_in(state.at("d")), values);
    EXPECT_ERROR(save_safetensors(path, state), "\"d\"", "sub-mesh");
  });
}

TEST_CASE("a model from safetensors computes as the saved one, and trains", "[ranks][devices]") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto make = [&] {
      return nn::Sequential{
          nn::Linear(mesh, 3, 4, kDouble),
          nn::MultiheadAttention(mesh, 4, 2, {.dtype = DType::kFloat64}),
          nn::MultiheadAttention(mesh, 4, 2, {.dtype = DType::kFloat64, .key_heads = 1})};
    };
    nn::Sequential saved = make();
    save_safetensors(scratch / "theirs", saved);
    save_safetensors(scratch / "ours", saved.state_dict());
    const ShardTensor query = saved.state_dict().at("1.query.weight");
    const ShardTensor joined = load(scratch / "theirs", mesh, {Shard(0)}, {"1.in_proj_weight"});
    EXPECT_EQ(values_in(slice(joined, 0, 0, 4)), values_in(query));
    EXPECT_EQ(values_in(slice(joined, 0, 8)), values_in(saved.state_dict().at("1.value.weight")));
    for (const char* name : {"theirs", "ours"}) {
      nn::Sequential net = make();
      nn::DataParallel model(net, mesh, {.shard_parameters = true});
      load_safetensors(scratch / name, model);
      EXPECT_EQ(snapshot(model), snapshot(saved));
      const ShardTensor result = model(wavy({3, 2, 3}, 1));
      EXPECT_NEAR(values_in(result), values_in(saved(replicated(wavy({3, 2, 3}, 1), mesh))));
      nn::mse_loss(result, 1).backward();
      EXPECT(model.parameters()[0].tensor.grad().defined());
    }
  });
}

TEST_CASE("a fused weight is one tensor in a file, and each rank loads its heads", "[ranks]") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = replicated(wavy({2, 4}, 1), mesh);
    const ShardTensor weight = replicated(wavy({16, 4}, 2), mesh);
    const ShardTensor bias = replicated(wavy({16}, 3), mesh);
    for (const bool is_transposed : {false, true}) {
      const ShardTensor stored = is_transposed ? transpose(weight) : weight;
      save_safetensors(scratch / "a", nn::StateDict{{"weight", stored}, {"bias", bias}});
      save_safetensors(scratch / "b", nn::StateDict{{"qkv.weight", stored}, {"qkv.bias", bias}});
      for (const bool is_renamed : {false, true}) {
        const nn::sharded_construction guard;
        nn::FusedLinear qkv(mesh, 4, {8, 4, 4}, {true, DType::kFloat64, is_transposed});
        nn::shard_module(qkv, {nn::column_parallel("", {.blocks = 2})});
        nn::StateDict renamed;
        for (const auto& [name, tensor] : qkv.state_dict()) renamed["qkv." + name] = tensor;
        is_renamed ? load_safetensors(scratch / "b", renamed)
                   : load_safetensors(scratch / "a", qkv);
        EXPECT_NEAR(values_in(concatenate(qkv(x), -1)), values_in(linear(x, weight, bias)));
        save_safetensors(scratch / "c", qkv);
        EXPECT_EQ(values_in(load(scratch / "c", mesh, {Shard(0)}, {"weight"})), values_in(stored));
        save_safetensors(scratch / "c", qkv.state_dict());
        EXPECT(load_safetensors(scratch / "c", qkv).missing.empty());
      }
      const nn::FusedLinear other(mesh, 4, {8, 4, 4}, {true, DType::kFloat64, !is_transposed});
      EXPECT_ERROR(load_safetensors(scratch / "a", other), "\"weight\"", "[16, 4]", "[4, 16]");
    }
  });
}

TEST_CASE("a load from safetensors that fails changes nothing", "[ranks]") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "a.safetensors";
    const ShardTensor stored = along(mesh, {1, 2});
    save_safetensors(path, nn::StateDict{{"a", stored}, {"b", stored}, {"c", stored}});
    const ShardTensor a = along(mesh, {7, 8});
    const ShardTensor other = along(mesh, {0, 0});
    const auto load_with = [&](const ShardTensor& c, bool converts) {
      load_safetensors(path, nn::StateDict{{"a", a}, {"b", other}, {"c", c}},
                       {.convert_dtypes = converts});
    };
    const nn::StateDict renamed = {{"a", a}, {"x", other}, {"y", clone(other)}};
    EXPECT_ERROR(load_safetensors(path, renamed), "a.safetensors", R"(missing are 2 ("x", "y"))",
                 R"(unexpected are 2 ("b", "c"))");
    EXPECT_ERROR(load_with(along(mesh, {1, 2, 3}), true), "\"c\"", "float32 [2]", "float32 [3]");
    EXPECT_ERROR(load_with(astype(a, DType::kFloat64), false), "\"c\"", "convert_dtypes");
    EXPECT_ERROR(load_with(astype(a, DType::kInt32), true), "\"c\"", "more than precision");
    EXPECT_ERROR(load_with(reshape(other, {2}), false), "reshape");
    EXPECT_ERROR(load_with({}, false), "\"c\"", "undefined");
    EXPECT_ERROR(load_safetensors(path, nn::Sequential()), "no tensors");
    save(scratch / "a.npy", stored);
    EXPECT_ERROR(load_safetensors(scratch / "a.npy", renamed), "not safetensors");
    EXPECT_EQ(values_in(a), {7, 8});

    const UnmatchedNames unmatched = load_safetensors(path, renamed, {.strict = false});
    EXPECT_EQ(unmatched.missing, {"x", "y"});
    EXPECT_EQ(unmatched.unexpected, {"b", "c"});
    EXPECT_EQ(values_in(a), {1, 2});
    EXPECT_EQ(values_in(other), {0, 0});
  });
}

TEST_CASE("safetensors need only one of tied tensors, but every slice of one storage", "[ranks]") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    save_safetensors(scratch / "a", nn::StateDict{{"embedding", along(mesh, {1, 2})}});
    Custom tied;
    const ShardTensor head =
        tied.register_parameter("head", tied.register_parameter("embedding", along(mesh, {0, 0})));
    load_safetensors(scratch / "a", tied);
    EXPECT_EQ(values_in(head), {1, 2});
    for (const double last : {4, 5}) {
      save_safetensors(scratch / "b", nn::StateDict{{"embedding", along(mesh, {last, 4})},
                                                    {"head", along(mesh, {last, last})}});
      if (last == 4) load_safetensors(scratch / "b", tied);
      if (last == 5)
        EXPECT_ERROR(load_safetensors(scratch / "b", tied), "embedding", "head", "ties");
      EXPECT_EQ(values_in(head), {4, 4});
    }
    const ShardTensor both = along(mesh, {0, 0, 0, 0});
    const nn::StateDict halves = {{"embedding", slice(both, 0, 0, 2)}, {"head", slice(both, 0, 2)}};
    EXPECT_ERROR(load_safetensors(scratch / "a", halves), R"(missing are 1 ("head"))");
    const Tensor flat = from_vector<float>({0, 0, 0, 0}, {4}).to(mesh.device());
    const nn::StateDict parts = {{"embedding", from_local(flat.slice(0, 0, 2), whole(mesh, {2}))},
                                 {"head", from_local(flat.slice(0, 2, 4), whole(mesh, {2}))}};
    EXPECT_ERROR(load_safetensors(scratch / "a", parts), R"(missing are 1 ("head"))");
    load_safetensors(scratch / "b", parts);
    EXPECT_EQ(flat.to_vector<float>(), {5, 4, 5, 5});
  });
}

TEST_CASE("each rank reads and writes only its part of a safetensors file", "[ranks]") {
  if (skips_without(OptionalPart::kJson)) return;
  if (!std::filesystem::exists("/proc/thread-self/io")) return skip("the kernel counts no I/O");
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    constexpr int64_t kShardBytes = 2 << 20;
    const nn::StateDict state = {{"w", zeros(ShardSpec(mesh, {3 << 8, 1 << 10}, {Shard(0)}))}};
    const int64_t written = bytes_of_this_thread("wchar");
    save_safetensors(scratch / "a", state);
    EXPECT(std::abs(bytes_of_this_thread("wchar") - written - kShardBytes) < 65536);
    const int64_t read = bytes_of_this_thread("rchar");
    load_safetensors(scratch / "a", state);
    EXPECT(std::abs(bytes_of_this_thread("rchar") - read - kShardBytes) < 65536);
  });
}

TEST_CASE("a save of safetensors that fails leaves what was there") {
  if (skips_without(OptionalPart::kJson)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1});
    const ShardTensor x = along(mesh, {1, 2});
    const auto save_as = [&](const std::string& name, const ShardTensor& tensor) {
      save_safetensors(scratch / "a", nn::StateDict{{name, tensor}});
    };
    scratch.put("a", "some notes");
    EXPECT_ERROR(save_as("x", x), "is not a safetensors file");
    scratch.put("a", safetensors_of_names({"old"}));
    save_as("x", x);
    const std::string before = scratch.get("a");
    EXPECT_ERROR(save_as("__metadata__", x), "reserved");
    EXPECT_ERROR(save_as("\xff", x), "UTF-8");
    EXPECT_ERROR(save_as("x", astype(x, DType::kComplex128)), "complex128");
    EXPECT_ERROR(save_as(std::to_string(world.rank()), x), "rank 0 has");
    EXPECT_ERROR(save_as("x", x + world.rank()), "differently");
    const ShardTensor large = zeros(ShardSpec(mesh, {1 << 18}, {Shard(0)}));
    with_file_size_limit(scratch, 1 << 20,
                         [&] { EXPECT_ERROR(save_as("x", large), "cannot be written"); });
    EXPECT(scratch.get("a") == before && !std::filesystem::exists(scratch / ".a.part"));
  });
}

TEST_CASE("any name in a safetensors file can be read, but none may be there twice") {
  if (skips_without(OptionalPart::kJson)) return;
  const World world = World::alone();
  const Scratch scratch(world);
  const DeviceMesh mesh(world, {1});
  scratch.put("a", safetensors_of_names({"g/x", "a", "a/b", "a%2Fb", "../x", "", ".."}));
  std::map<std::string, double> found;
  for (const StoredEntry& entry : inspect(scratch / "a")) {
    if (entry.is_array)
      found[entry.name] = load(scratch / "a", mesh, {Replicate()}, {entry.name}).item<double>();
  }
  EXPECT(
      found ==
      std::map<std::string, double>{
          {"g/x", 1}, {"a", 2}, {"a%2Fb%", 3}, {"a%2Fb", 4}, {"..%2Fx", 5}, {"%", 6}, {"..%", 7}});
  const ShardTensor byte = zeros(whole(mesh, {}), DType::kUInt8);
  load_safetensors(scratch / "a", nn::StateDict{{"../x", byte}}, {.strict = false});
  EXPECT_EQ(byte.item<int>(), 5);
  scratch.put("a", safetensors_of_names({"x", "\\u0078"}));
  EXPECT_ERROR(inspect(scratch / "a"), "\"x\" twice");
}

TEST_CASE("an index of safetensors stays in its folder, and names the file that is wrong") {
  if (skips_without(OptionalPart::kJson)) return;
  const World world = World::alone();
  const Scratch scratch(world);
  const DeviceMesh mesh(world, {1});
  for (const char* name : {"outside", "m/first", "m/below/second"})
    scratch.put(name, safetensors_of_names({"a", "b"}));
  scratch.put("m/pointer", "version https://git-lfs.github.com/spec/v1");
  scratch.put("m/other", safetensors_of_names({"c"}));
  const std::string index = scratch / "m/model.safetensors.index.json";
  const nn::StateDict state = {{"a", zeros(whole(mesh, {}), DType::kUInt8)},
                               {"b", zeros(whole(mesh, {}), DType::kUInt8)}};
  const auto load_from = [&](const std::string& file) {
    scratch.put("m/model.safetensors.index.json",
                R"({"weight_map": {"a": "first", "b": ")" + file + "\"}}");
    load_safetensors(index, state);
  };
  for (const std::string& file : std::vector<std::string>{"../outside", "below/../../outside",
                                                          scratch / "outside", "", "first\\u0000"})
    EXPECT_ERROR(load_from(file), "\"b\"", "within its own folder");
  EXPECT_ERROR(load_from("pointer"), "\"pointer\"", "not a safetensors file");
  EXPECT_ERROR(load_from("other"), "\"b\"", "is not in \"other\"");
  EXPECT_ERROR(load_from("absent"), "\"absent\"", "does not exist");
  EXPECT_EQ(state.at("a").item<int>(), 0);
  EXPECT_EQ(load(index, mesh, {Replicate()}, {"a"}).item<int>(), 1);
  load_from("./below/second");
  EXPECT_EQ(state.at("b").item<int>(), 2);
  scratch.put("m/model.safetensors.index.json", R"({"hidden_size": 8})");
  EXPECT_ERROR(inspect(index), "weight_map");
}

}  // namespace
}  // namespace shardtensor::test
