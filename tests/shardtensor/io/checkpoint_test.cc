#include <shardtensor/io.h>

#include <filesystem>

#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"
#include "tests/support/scratch.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

TEST_CASE("an optimiser of halves is restored with or without master weights", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const bool has_masters : {false, true}) {
      const ShardTensor weight = along(mesh, {1, 2, 3}, DType::kBFloat16).set_requires_grad();
      nn::Sgd first({{"w", weight}}, {.learning_rate = 0x1p-12, .master_weights = has_masters});
      sum(weight).backward();
      first.step();
      CheckpointWriter(world).add("sgd", first.state_dict()).save(scratch / "run");

      nn::Sgd second({{"w", weight.redistribute({Replicate()}).detach()}});
      CheckpointReader(world, scratch / "run").restore("sgd", second);
      const double kept = has_masters ? 0x1p-12 : 0;
      EXPECT_EQ(second.learning_rate(), 0x1p-12);
      EXPECT_EQ(values_in(second.state_dict().at("w.master_weight")),
                {1 - kept, 2 - kept, 3 - kept});
    }
  });
}

TEST_CASE("a checkpoint loads on other ranks, and never as another dtype", "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({4}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh all(world, {-1}, on_backend());
    const DeviceMesh two = DeviceMesh::from_ranks(world, {2}, {3, 1}, on_backend());
    const ShardTensor ragged =
        sharded({1, 2, 3, 4, 5, 6}, ShardSpec(all, {3, 2}, {Shard(0)}, {{0, 2, 0, 1}, {}}));
    const std::string odd = "../zarr.json \xff";
    CheckpointWriter(world)
        .add("x", along(all, {257, 1, 2}))
        .add(odd, ragged)
        .add("sums", sum(ragged, 0))
        .add("big", UINT64_MAX)
        .save(scratch / "run");

    const CheckpointReader saved(world, scratch / "run");
    EXPECT_EQ(saved.names(), {odd, "big", "sums", "x"});
    const ShardTensor x = zeros(ShardSpec(two, {3}, {Shard(0)}), DType::kFloat32);
    saved.restore("x", x);
    EXPECT_EQ(everywhere(x), {257, 1, 2});
    EXPECT_ERROR(saved.restore("x", astype(x, DType::kBFloat16)), "\"x\"", "float32 [3]",
                 "bfloat16 [3]");
    EXPECT_ERROR(saved.restore("sums", x), "\"sums\"", "[2]", "[3]");
    EXPECT_ERROR(saved.restore("y", x), "\"y\"", "is missing");
    EXPECT_EQ(everywhere(saved.tensor("sums", two, {Replicate()})), {9, 12});
    EXPECT_EQ(everywhere(saved.tensor(odd, two, {Shard(1)})), {1, 2, 3, 4, 5, 6});
    EXPECT(saved.tensor(odd, all, {Shard(0)}, saved.cuts(odd)).spec() == ragged.spec());
    EXPECT_EQ(saved.scalar<uint64_t>("big"), UINT64_MAX);
    EXPECT_ERROR(saved.scalar<int>("big"), "scalar");
    EXPECT_ERROR(CheckpointWriter(world).add("x", 1).add("x", x), "taken");
    EXPECT_ERROR(CheckpointWriter(world).add(std::to_string(world.rank()), 1).save(scratch / "run"),
                 "rank 0 has \"0: int32");
    EXPECT_ERROR(CheckpointWriter(world).add("m", nn::StateDict{{"w", x}}).add("m.step", 1),
                 "taken");
    EXPECT_ERROR(save(scratch / "run/x", x), "would be within");
    CheckpointWriter(world).add("x", x).save(scratch / "run");
    EXPECT_ERROR(saved.restore("x", x), "replaced by a later save");
    scratch.put("run/notes.txt", "text");
    EXPECT_ERROR(CheckpointWriter(world).save(scratch / "run"), "\"notes.txt\"", "would delete");
    scratch.once([&] { std::filesystem::remove(scratch / "run/x/c/0"); });
    EXPECT_ERROR(load(scratch / "run", all, {Shard(0)}), "missing the chunk");
    EXPECT_ERROR(CheckpointWriter(world).save(scratch / ""), "is not a checkpoint");
  });
}

TEST_CASE("training goes on from a checkpoint as if unbroken, on another layout",
          "[ranks][devices]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto run = [&](bool resumes) {
      nn::Sequential net{nn::Linear(mesh, 3, 5, kDouble),
                         nn::BatchNorm(mesh, 5, {.dtype = DType::kFloat64}), nn::Dropout(0.3)};
      nn::DataParallel model(net, mesh, {.shard_parameters = !resumes});
      nn::Adam adam(model.parameters(), {.learning_rate = 0.1, .eps = 0.01});
      PendingSave pending;
      if (resumes) {
        const CheckpointReader saved(world, scratch / "run");
        EXPECT_ERROR(saved.restore("model", nn::Sequential()), "model.0.bias", "no place");
        saved.restore("model", model);
        saved.restore("adam", adam);
        saved.restore("random", Generator::of(world));
      }
      for (int step = resumes ? 2 : 0; step < 4; ++step) {
        if (step == 2 && !resumes)
          pending = CheckpointWriter(world)
                        .add("model", model.state_dict())
                        .add("adam", adam.state_dict())
                        .add("random", Generator::of(world))
                        .start_save(scratch / "run");
        adam.zero_grad();
        nn::mse_loss(model(wavy({4, 3}, step)), 1).backward();
        adam.step();
      }
      pending.wait();
      return snapshot(model);
    };
    const Values unbroken = run(false);
    EXPECT_NEAR(run(true), unbroken);
  });
}

TEST_CASE("no flipped bit or missing file of a checkpoint gives wrong values") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1});
    CheckpointWriter(world).add("field", along(mesh, {1, 2, 3})).save(scratch / "run");
    const auto read = [&] {
      return values_in(CheckpointReader(world, scratch / "run").tensor("field", mesh, {Shard(0)}));
    };
    for (const std::string name : {"run/field/c/0", "run/field/zarr.json", "run/zarr.json"}) {
      const std::string sound = scratch.get(name);
      const bool is_of_tensor = name != "run/zarr.json";
      for (size_t at = 0; at < sound.size(); ++at) {
        std::string flipped = sound;
        flipped[at] = static_cast<char>(flipped[at] ^ 1 << at % 8);
        scratch.put(name, flipped);
        EXPECT_ERROR(read(), is_of_tensor ? "\"field\"" : "run");
      }
      scratch.once([&] { std::filesystem::remove(scratch / name); });
      EXPECT_ERROR(read(), is_of_tensor ? "\"field\"" : "not a checkpoint");
      scratch.put(name, sound);
    }
    EXPECT_EQ(read(), {1, 2, 3});
  });
}

TEST_CASE("a sound chunk of another save, or from another place, is an error") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1});
    const ShardTensor x = from_function<float>(ShardSpec(mesh, {1 << 20}, {Shard(0)}),
                                               [](const Shape& i) { return i[0]; });
    CheckpointWriter(world).add("x", x).save(scratch / "run");
    CheckpointWriter(world).add("x", x + 1).save(scratch / "other");
    const CheckpointReader saved(world, scratch / "run");
    const std::string first = scratch.get("run/x/c/0");
    scratch.put("run/x/c/0", scratch.get("other/x/c/0"));
    EXPECT_ERROR(saved.restore("x", x), "\"x\"", "chunks of another");
    scratch.put("run/x/c/0", scratch.get("run/x/c/1"));
    scratch.put("run/x/c/1", first);
    EXPECT_ERROR(saved.restore("x", x), "\"x\"", "chunks of another");
  });
}

TEST_CASE("a save deletes no stray file at any depth, and is not blocked by .DS_Store", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = arange(ShardSpec(mesh, {2, 2}, {Shard(0)}));
    const auto save_both = [&](int offset) {
      CheckpointWriter(world).add("u", x + offset).save(scratch / "run");
      save(scratch / "a.zarr", x + offset);
    };
    for (const char* name : {"run/.DS_Store", "a.zarr/Thumbs.db"}) scratch.put(name, "");
    EXPECT(!CheckpointReader::exists(world, scratch / "run"));
    save_both(0);
    for (const std::string name :
         {"run/u/notes.txt", "run/u/c/0/0.bak", "run/u/c/.notes", "run/u/7",
          "a.zarr/data/c/0/notes", "a.zarr/.zshrc", "a.zarr/2024.1"}) {
      scratch.put(name, "text");
      EXPECT_ERROR(save_both(0), name.substr(name.find('/') + 1), "would delete");
      EXPECT_EQ(scratch.get(name), "text");
      scratch.once([&] { std::filesystem::remove(scratch / name); });
    }
    for (const char* name : {"run/.DS_Store", "run/u/._zarr.json", "run/u/c/0/.nfs00000000012a4f01",
                             "a.zarr/.DS_Store", "a.zarr/data/c/desktop.ini"})
      scratch.put(name, "");
    save_both(1);
    for (const char* name : {"run", "a.zarr"})
      EXPECT_EQ(values_in(load(scratch / name, mesh, {Shard(0)})), {1, 2, 3, 4});
  });
}

TEST_CASE("a save that runs out of room, is abandoned or stops midway leaves the last one") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({2}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1});
    const std::string path = scratch / "run";
    const auto number = [&] { return CheckpointReader(world, path).scalar<int>("number"); };
    scratch.once([&] { std::filesystem::create_directory(path); });
    EXPECT(!CheckpointReader::exists(world, path));
    CheckpointWriter(world).add("number", 1).save(path);
    CheckpointWriter next(world);
    next.add("number", 2).add("field", zeros(ShardSpec(mesh, {1 << 20}, {Shard(0)})));
    {
      PendingSave abandoned = next.start_save(path);
      // A world of one rank stands for another job.
      EXPECT_ERROR(CheckpointWriter(World::alone()).add("number", 9).save(path), "another save");
      abandoned.abandon();
    }
    scratch.once([&] {
      std::filesystem::create_directory(scratch / ".run.part");
      std::filesystem::rename(path, scratch / ".run.part/old");
      std::filesystem::create_directory(path);
    });
    EXPECT(CheckpointReader::exists(world, path) && number() == 1);

    with_file_size_limit(scratch, 1 << 20, [&] {
      EXPECT_ERROR(next.save(path), "\"field\"", "cannot be written");
      EXPECT_ERROR(next.start_save(path).wait(), "\"field\"", "cannot be written");
    });
    EXPECT(number() == 1 && !std::filesystem::exists(scratch / ".run.part"));
    next.save(path);
    EXPECT_EQ(number(), 2);
  });
}

}  // namespace
}  // namespace shardtensor::test
