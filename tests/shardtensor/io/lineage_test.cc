// Ranks that compute "the same" tensor differently get an error by the next exchange or save.

#include <shardtensor/io.h>

#include <filesystem>
#include <functional>

#include "tests/shardtensor/io/parts.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// Runs `fn` on a new mesh of 2 ranks, both of which have to get a mismatch with these words.
void expect_divergence(World& world, const std::string& name, const char* words,
                       const std::function<void(const DeviceMesh&, bool is_root)>& fn) {
  set_context(name);
  const DeviceMesh mesh(world, {2}, on_backend());
  const std::optional<Error> error = error_of([&] { fn(mesh, world.rank() == 0); });
  EXPECT(error && error->code() == ErrorCode::kMismatch);
  if (error && std::string(error->what()).find(words) == std::string::npos)
    EXPECT_EQ(std::string(error->what()), words);
}

ShardTensor ones_on(const DeviceMesh& mesh) { return full(ShardSpec(mesh, {4}, {Shard(0)}), 1.0); }

TEST_CASE("ranks that compute a tensor differently get an error at its next exchange", "[ranks]") {
  using Change = std::function<ShardTensor(const ShardTensor& u, bool is_root)>;
  const std::vector<std::pair<std::string, Change>> changes = {
      {"a number that one rank has read",
       [](const ShardTensor& u, bool is_root) { return u += (is_root ? 0.5 : 0.0) * u; }},
      {"another operator",
       [](const ShardTensor& u, bool is_root) { return is_root ? sin(u) : cos(u); }},
      {"another option",
       [](const ShardTensor& u, bool is_root) { return pow(u, is_root ? 3 : 4); }},
      {"another tensor",
       [](const ShardTensor& u, bool is_root) { return is_root ? u : full_like(u, 100); }},
      {"another scattered tensor",
       [](const ShardTensor& u, bool is_root) {
         const auto scattered = [&] {
           return scatter_tensor(Tensor::zeros({4}, DType::kFloat64), 0, u.mesh(), {Shard(0)});
         };
         const std::array both = {scattered(), scattered()};
         return both[is_root ? 0 : 1];
       }},
      {"another Tensor operand",
       [](const ShardTensor& u, bool is_root) {
         return u * from_vector(Values{1, 2, is_root ? 3.0 : 0.0, 4}, {4});
       }},
      {"a write through a view on one rank",
       [](const ShardTensor& u, bool is_root) {
         if (is_root) assign(slice(u, 0, 3, 4), 7);
         return u;
       }},
      {"a write through a detached handle on one rank",
       [](const ShardTensor& u, bool is_root) {
         if (is_root) u.detach() *= 2;
         return u;
       }},
      {"a map of a tensor that differs",
       [](const ShardTensor& u, bool is_root) {
         map<double>(u, u * (is_root ? 1 : 2), [](double value) { return value; });
         return u;
       }},
      {"a map by another function",
       [](const ShardTensor& u, bool is_root) {
         const std::array both = {empty_like(u), empty_like(u)};
         map<double>(both[0], u, [](double value) { return value; });
         map<double>(both[1], u, [](double value) { return 100 * value; });
         return both[is_root ? 0 : 1];
       }},
      {"a stencil by another function",
       [](const ShardTensor& u, bool is_root) {
         const ShardTensor field = with_halo(u, {.width = {1}});
         const std::array both = {empty_like(u), empty_like(u)};
         stencil<double>(both[0], field, [](At<double> at) { return at(-1); });
         stencil<double>(both[1], field, [](At<double> at) { return at(1); });
         return both[is_root ? 0 : 1];
       }},
  };
  using Exchange = std::function<void(const ShardTensor&)>;
  const std::vector<Exchange> exchanges = {
      [](const ShardTensor& u) { mean(u); }, [](const ShardTensor& u) { u.full_tensor(); },
      [](const ShardTensor& u) { with_halo(u, {.width = {1}}); },
      [](const ShardTensor& u) {
        const ShardTensor weight =
            full(ShardSpec(u.mesh(), {1}, {Replicate()}), 1.0).set_requires_grad();
        (u * weight).backward(u);
      }};
  on_ranks({2}, [&](World& world) {
    for (size_t index = 0; index < changes.size(); ++index) {
      // The first change meets every kind of exchange, and the others one each.
      for (size_t kind = 0; kind < exchanges.size(); ++kind) {
        if (index != 0 && kind != index % exchanges.size()) continue;
        expect_divergence(world, changes[index].first, "computed the tensors",
                          [&](const DeviceMesh& mesh, bool is_root) {
                            exchanges[kind](changes[index].second(ones_on(mesh), is_root));
                          });
      }
    }
  });
}

TEST_CASE("a learning rate that one rank sets is caught before anything is saved", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const auto trained = [](const DeviceMesh& mesh, bool is_root) {
      const ShardTensor weight = full(ShardSpec(mesh, {1}, {Replicate()}), 1.0).set_requires_grad();
      nn::Sgd optimizer({{"weight", weight}});
      if (is_root) optimizer.set_learning_rate(0.25);
      sum(ones_on(mesh) * weight).backward();
      optimizer.step();
      return weight;
    };
    expect_divergence(world, "checkpoint", "\"weight\"", [&](const DeviceMesh& mesh, bool is_root) {
      CheckpointWriter writer(world);
      writer.add("weight", trained(mesh, is_root));
      writer.save(scratch / "checkpoint");
    });
    expect_divergence(world, "save", "nothing was saved",
                      [&](const DeviceMesh& mesh, bool is_root) {
                        save(scratch / "weight.npy", trained(mesh, is_root));
                      });
    EXPECT(!std::filesystem::exists(scratch / "checkpoint") &&
           !std::filesystem::exists(scratch / "weight.npy"));
    expect_divergence(
        world, "next step", "computed the tensors",
        [&](const DeviceMesh& mesh, bool is_root) { sum(ones_on(mesh) * trained(mesh, is_root)); });
  });
}

TEST_CASE("tensors from different files, entries, samples or fields are told apart", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh first_mesh(world, {2}, on_backend());
    const ShardTensor ones = ones_on(first_mesh);
    save(scratch / "0.npy", ones);
    save(scratch / "1.npy", 100 * ones);
    for (const int run : {0, 1}) {
      CheckpointWriter writer(world);
      writer.add("0", ones + run);
      writer.add("1", 100 * ones);
      writer.save(scratch / ("run" + std::to_string(run)));
    }
    const auto saved = [&](const DeviceMesh& mesh, int run, int entry) {
      return CheckpointReader(world, scratch / ("run" + std::to_string(run)))
          .tensor(std::to_string(entry), mesh, {Shard(0)});
    };
    const auto sampled = [](const DeviceMesh& mesh, int index, int field) {
      const auto read = [](int64_t number) {
        const double value = number == 0 ? 1 : 2;
        return data::Sample{
            {{"0", from_vector(Values(4, value), {4})}, {"1", from_vector(Values(4, 100), {4})}}};
      };
      const data::Reader reader = data::function_reader(
          2, read, {.mesh = mesh, .placements = {{"0", {Shard(0)}}, {"1", {Shard(0)}}}});
      return reader[index][std::to_string(field)].tensor();
    };
    using Read = std::function<ShardTensor(const DeviceMesh&, int which)>;
    const std::vector<std::pair<std::string, Read>> reads = {
        {"files",
         [&](const DeviceMesh& mesh, int which) {
           return load(scratch / (std::to_string(which) + ".npy"), mesh, {Shard(0)});
         }},
        {"checkpoints", [&](const DeviceMesh& mesh, int which) { return saved(mesh, which, 0); }},
        {"entries", [&](const DeviceMesh& mesh, int which) { return saved(mesh, 0, which); }},
        {"samples", [&](const DeviceMesh& mesh, int which) { return sampled(mesh, which, 0); }},
        {"fields", [&](const DeviceMesh& mesh, int which) { return sampled(mesh, 0, which); }}};
    for (const auto& entry : reads) {
      expect_divergence(world, entry.first, "computed the tensors",
                        [&](const DeviceMesh& mesh, bool is_root) {
                          const std::array all = {entry.second(mesh, 0), entry.second(mesh, 0),
                                                  entry.second(mesh, 1)};
                          // Two reads of the same values are one tensor.
                          EXPECT_EQ(values_in(mean(all[is_root ? 0 : 1])), {1});
                          mean(all[is_root ? 0 : 2]);
                        });
    }

    // Ranks may reach one checkpoint by different paths.
    const CheckpointReader reader(world, scratch / (world.rank() == 0 ? "run0" : "./run0"));
    const DeviceMesh last_mesh(world, {2}, on_backend());
    EXPECT_EQ(values_in(mean(reader.tensor("1", last_mesh, {Shard(0)}))), {100});
  });
}

TEST_CASE("from_local refuses replicas that differ", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const auto adopted = [&](int value) {
      return from_local(from_vector(std::vector{value}, {1}).to(mesh.device()), mesh,
                        {Shard(0), Replicate()});
    };
    EXPECT_ERROR(adopted(world.rank() == 3 ? 5 : 0), "from_local", "ranks 2 and 3", "replicas");
    EXPECT_EQ(values_in(adopted(world.rank() / 2)), {0, 1});
  });
}

TEST_CASE("work that one rank does for itself is not flagged", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {2}, {0, 1}, on_backend());
    const ShardTensor u = ones_on(mesh);
    const ShardTensor buffer = empty_like(u);
    if (world.rank() == 0) {
      clone(slice(u, 0, 0, 2)) += 5;
      exp(u, buffer);
      u.local().fill(2);
    }
    multiply(u, 2, buffer);
    const auto by_rank = [&](const std::vector<ShardTensor>& parts) {
      return parts[0] * (world.rank() + 1);
    };
    const ShardTensor own =
        world.rank() == 0 ? from_local(u.local().clone(), u.spec()) : zeros(u.spec());
    const ShardTensor total = local_map(by_rank, {buffer}) + own;
    // A rank outside the mesh need not follow its operators.
    if (mesh.is_member()) total += 1;
    const DeviceMesh all(world, {-1}, on_backend());
    EXPECT_EQ(values_in(total.redistribute(ShardSpec(all, {4}, {Shard(0)}))), {7, 7, 5, 5});
    const Scratch scratch(world);
    save(scratch / "total.npy", total);
  });
}

}  // namespace
}  // namespace shardtensor::test
