#include <chrono>
#include <unordered_set>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

TEST_CASE("meshes come from shapes and from rank lists", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const int rank = world.rank();
    const DeviceMesh grid(world, {-1, 2}, {.names = {"y", "x"}, .backend = backend()});
    EXPECT_EQ(grid.shape(), {2, 2});
    EXPECT_EQ(grid.coordinate(), {rank / 2, rank % 2});
    EXPECT_EQ(to_string(grid), "DeviceMesh(y=2, x=2, " + to_string(backend()) + ")");

    const DeviceMesh rotated = DeviceMesh::from_ranks(world, {-1}, {1, 2, 3, 0}, on_backend());
    EXPECT_EQ(scatter_tensor(arange({4}), 0, rotated, {Shard(0)}).local().item<int>(),
              (rank + 3) % 4);
    EXPECT(rotated != DeviceMesh(world, {4}, on_backend()));
    EXPECT(grid == DeviceMesh::from_ranks(world, {2, 2}, {0, 1, 2, 3}, on_backend()));
  });
}

TEST_CASE("sub-meshes work side by side", "[ranks]") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {2, 3}, {5, 3, 1, 0, 2, 4},
                                                   {.names = {"y", "x"}, .backend = backend()});
    const bool is_odd = world.rank() % 2 == 1;
    EXPECT_EQ(mesh["x"].ranks(), is_odd ? std::vector{5, 3, 1} : std::vector{0, 2, 4});
    EXPECT_EQ((mesh[{"x", "y"}].ranks()), {5, 0, 3, 2, 1, 4});
    const Tensor own = from_vector<int>({world.rank()}, {1});
    // The rows make different numbers of calls.
    for (int repeat = 0; repeat < (is_odd ? 3 : 1); ++repeat) {
      EXPECT_EQ(sum(from_local(own, mesh["x"], {Shard(0)})).item<int>(), is_odd ? 9 : 6);
    }
    EXPECT_EQ(sum(from_local(own, mesh["y"], {Partial()})).item<int>(), 5);
    const int last = mesh["x"].ranks().back();
    EXPECT_EQ(scatter_tensor(own, last, mesh["x"], {Replicate()}).item<int>(), last);
    EXPECT_ERROR(scatter_tensor(own, is_odd ? 0 : 1, mesh["x"], {Replicate()}),
                 "outside this sub-mesh");
    EXPECT_ERROR(mesh["z"], "\"z\"", "y or x");
    EXPECT_ERROR((mesh[{"x", "x"}]), "repeated");
  });
}

TEST_CASE("between meshes, parallel sub-meshes are replicas", "[ranks]") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {2, -1}, {.names = {"y", "x"}, .backend = backend()});
    const DeviceMesh first_row(world, {world.size() / 2}, on_backend());
    EXPECT(mesh["x"] != first_row);
    const Shape shape = {5, 3};
    ShardTensor x = scatter_tensor(arange(shape), 0, mesh, {Shard(1), Shard(0)});
    for (const ShardSpec& spec :
         {ShardSpec(mesh["x"], shape, {Shard(1)}), ShardSpec(mesh["y"], shape, {Partial()}),
          ShardSpec(mesh[{"x", "y"}], shape, {Shard(0), Shard(0)}),
          ShardSpec(mesh[{"x", "y"}]["x"], shape, {Shard(0)}),
          ShardSpec(mesh["x"], shape, {Shard(1)}), ShardSpec(first_row, shape, {Shard(1)}),
          ShardSpec(mesh["x"], shape, {Shard(0)}),
          ShardSpec(mesh, shape, {Replicate(), Shard(0)})}) {
      set_context(to_string(x) + " to " + to_string(spec));
      x = x.redistribute(spec);
      if (spec.mesh().is_member()) {
        EXPECT_EQ(x.full_tensor().to_vector<float>(), arange(shape).to_vector<float>());
      }
    }
  });
}

TEST_CASE("a sub-mesh lets members work without the other ranks", "[ranks]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh pair =
        DeviceMesh::from_ranks(world, {2}, {2, 1}, {.names = {"x"}, .backend = backend()});
    if (pair.is_member()) {
      EXPECT_EQ(sum(scatter_tensor(arange({4}), 1, pair["x"], {Shard(0)})).item<int>(), 6);
    } else {
      EXPECT_ERROR(scatter_tensor(Tensor(), 1, pair["x"], {Shard(0)}), "outside");
    }
  });
}

TEST_CASE("outside a mesh a tensor is metadata", "[ranks]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {2}, {2, 1}, on_backend());
    EXPECT_EQ(mesh.is_member(), world.rank() == 1 || world.rank() == 2);
    const ShardTensor x =
        scatter_tensor(world.rank() == 0 ? arange({5}) : Tensor(), 0, mesh, {Shard(0)});
    const ShardTensor total = sum(with_halo(x.redistribute({Replicate()}), {.width = {1}}));
    EXPECT_EQ(from_local(mesh.is_member() ? x.local() : Tensor(), mesh, {Shard(0)}).spec(),
              x.spec());
    if (mesh.is_member()) {
      EXPECT_EQ(total.item<int>(), 10);
    } else {
      EXPECT(x.shape() == Shape{5} && x.dtype() == DType::kFloat32);
      EXPECT(x.local().numel() == 0 && total.local().numel() == 0 && x.local_box().empty());
      EXPECT_ERROR(total.item<int>(), "item", "outside", "is_member");
      EXPECT_ERROR(x.full_tensor(), "full_tensor", "outside");
    }
    const Tensor back = x.gather(0);
    EXPECT_EQ(back.defined(), world.rank() == 0);
    if (back.defined()) EXPECT_EQ(back.to_vector<float>(), {0, 1, 2, 3, 4});
  });
}

TEST_CASE("a bad mesh throws on every rank", "[ranks]") {
  on_ranks({3}, [](World& world) {
    EXPECT_ERROR(DeviceMesh(world, {2, 2}), "DeviceMesh", "2x2", "4 ranks", "has 3", "mpirun -n 4");
    EXPECT_ERROR(DeviceMesh(world, {-1, 2}), "-1", "divide");
    EXPECT_ERROR(DeviceMesh(world, {-1, -1}), "one may be -1");
    EXPECT_ERROR(DeviceMesh(world, {0}), "[0]");
    EXPECT_ERROR(DeviceMesh(world, {}), "[]");
    EXPECT_ERROR(DeviceMesh(world, {int64_t{1} << 32, int64_t{1} << 32}), "overflows");
    EXPECT_ERROR(DeviceMesh(world, {3}, {.names = {"a", "b"}}), "a, b");
    EXPECT_ERROR(DeviceMesh(world, {3, 1}, {.names = {"a", "a"}}), "different name");
    EXPECT_ERROR(DeviceMesh(world, {3}, {.timeout = std::chrono::seconds(0)}), "timeout");
    EXPECT_ERROR(DeviceMesh::from_ranks(world, {3}, {0, 1, 1}), "rank 1 is repeated");
    EXPECT_ERROR(DeviceMesh::from_ranks(world, {2}, {0, 3}), "rank 3", "0 to 2");
    EXPECT_ERROR(DeviceMesh::from_ranks(world, {2}, {}), "2 places");
    EXPECT_ERROR(DeviceMesh(world, {world.rank() == 2 ? 2 : 3}), "rank 2", "same arguments");
    EXPECT_EQ(DeviceMesh(world, {3}, {.timeout = std::chrono::hours::max()}).size(), 3);
  });
}

TEST_CASE("specs hold default, balanced and given cuts", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const auto lengths = [&](const Cuts& cuts) {
      return ShardSpec(mesh, {5, 3}, {Shard(0), Shard(-2)}, cuts).cuts().lengths()[0];
    };
    EXPECT_EQ(lengths({}), {2, 1, 1, 1});
    EXPECT_EQ(lengths({{0, 4, 0, 1}, {}}), {0, 4, 0, 1});
    const DeviceMesh line(world, {4}, on_backend());
    EXPECT_EQ(ShardSpec(line, {9}, {Shard(0)}).cuts().lengths()[0], {3, 3, 3, 0});
    const ShardSpec balanced(line, {9}, {Shard(0)}, Cuts::balanced());
    EXPECT_EQ(balanced.box(2), {{5}, {2}});
    EXPECT(balanced != ShardSpec(line, {9}, {Shard(0)}));
    EXPECT_EQ(to_string(balanced),
              "ShardSpec([9], [Shard(0)], dimension 0 cut 3+2+2+2, DeviceMesh(4, " +
                  to_string(backend()) + "))");

    EXPECT_ERROR(lengths({{2, 3}, {}}), "[2, 3]", "4 piece lengths", "add up to 5");
    EXPECT_ERROR(lengths({{6, -1, 0, 0}, {}}), "[6, -1, 0, 0]");
    EXPECT_ERROR(lengths({{2, 1, 1, 1}}), "cuts for 1 dimensions");
    EXPECT_ERROR(ShardSpec(mesh, {5}, {Shard(0)}), "ShardSpec", "1 placements", "2x2");
    EXPECT_ERROR(ShardSpec(line, {5}, {Shard(-2)}), "dimension -2", "-1 to 0");
    EXPECT_ERROR(ShardSpec(mesh, {5}, {Partial(), Partial(ReduceOp::kMax)}), "same one");
    EXPECT_ERROR(zeros(ShardSpec(line, {int64_t{1} << 61}, {Shard(0)})), "zeros", "overflows");
  });
}

TEST_CASE("inferred and declared specs are equal, before and after use", "[ranks]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardSpec declared(mesh, {3, 7}, {Shard(-1)});
    const ShardTensor x = from_local(arange(declared.local_box().shape), mesh, {Shard(1)});
    const std::unordered_set<ShardSpec> seen = {x.spec()};
    const size_t hash = declared.hash();
    for (int use = 0; use < 2; ++use) {
      EXPECT(x.spec() == declared && x.spec().hash() == hash && declared.hash() == hash);
      EXPECT(seen.contains(declared));
      sum(x.redistribute({Shard(0)}).redistribute(declared));
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
