#include <shardtensor/io.h>

#include "tests/shardtensor/io/parts.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

PendingSave start_step(const DeviceMesh& mesh, const std::string& path, double step) {
  return CheckpointWriter(mesh.world()).add("u", along(mesh, {step, -step})).start_save(path);
}

Values saved_step(const DeviceMesh& mesh, const std::string& path) {
  return values_in(CheckpointReader(mesh.world(), path).tensor("u", mesh, {Shard(0)}));
}

TEST_CASE("a pending save is published when it is replaced or goes out of scope", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    PendingSave pending;
    for (const int step : {1, 2, 3})
      pending = start_step(mesh, scratch / std::to_string(step), step);
    pending.wait();
    {
      const PendingSave local = start_step(mesh, scratch / "4", 4);
    }
    {
      std::vector<PendingSave> several;
      for (const int step : {5, 6, 7})
        several.push_back(start_step(mesh, scratch / std::to_string(step), step));
      several.erase(several.begin());
    }
    for (int step = 1; step <= 7; ++step)
      EXPECT_EQ(saved_step(mesh, scratch / std::to_string(step)), {1.0 * step, -1.0 * step});

    for (const int step : {1, 2, 3}) pending = start_step(mesh, scratch / "same", step);
    EXPECT_EQ(saved_step(mesh, scratch / "./same/"), {3, -3});
    pending = start_step(mesh, scratch / "last", 1);
    CheckpointWriter(world).add("u", along(mesh, {2, -2})).save(scratch / "last");
    pending.wait();
    EXPECT_EQ(saved_step(mesh, scratch / "last"), {2, -2});
  });
}

TEST_CASE("a pending save is abandoned only by a call or by an exception", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::string path = scratch / "run";
    start_step(mesh, path, 1).wait();
    start_step(mesh, path, 2).abandon();
    const auto interrupted = [&] {
      const PendingSave pending = start_step(mesh, path, 3);
      throw Error(ErrorCode::kIo, "interrupted");
    };
    EXPECT_ERROR(interrupted(), "interrupted");
    EXPECT_EQ(saved_step(mesh, path), {1, -1});
    if (world.size() == 1) return;
    PendingSave pending = start_step(mesh, path, 4);
    EXPECT_ERROR(world.rank() == 0 ? pending.wait() : pending.abandon(), "to publish",
                 "to abandon");
    EXPECT_EQ(saved_step(mesh, path), {1, -1});
  });
}

TEST_CASE("the failure of a save that nobody waits for throws on every rank", "[ranks]") {
  if (skips_without(OptionalPart::kZarr)) return;
  on_ranks({1, 3}, [](World& world) {
    const Scratch scratch(world);
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto start_blocked = [&](const std::string& name) {
      PendingSave pending = start_step(mesh, scratch / name, 1);
      scratch.put(name + "/thesis", "text");
      return pending;
    };
    EXPECT_ERROR(start_blocked("dropped"), "dropped", "is not a checkpoint");
    PendingSave pending = start_blocked("replaced");
    EXPECT_ERROR(pending = start_step(mesh, scratch / "next", 2), "replaced", "not a checkpoint");
    pending.wait();
    EXPECT_EQ(saved_step(mesh, scratch / "next"), {2, -2});
    EXPECT_EQ(scratch.get("replaced/thesis"), "text");
  });
}

}  // namespace
}  // namespace shardtensor::test
