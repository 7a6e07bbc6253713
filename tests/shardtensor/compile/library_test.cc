// The rest of the library works inside a compiled function.

#include "tests/shardtensor/compile/scenario.h"

namespace shardtensor::test {
namespace {

TEST_CASE("tensors with halos work inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const HaloOptions halo = {.width = {1, 2}, .boundary = {Periodic(), Constant(5.0)}};
    const ShardTensor u = with_halo(s.field(1), halo);
    std::vector<ShardTensor> results;
    s.run([&] {
      // The ghost cells are out of date after this write, so a shift must not trust them.
      u *= 2;
      results.push_back(blurred(u) + pad(slice(u, 1, 1), {0, {0, 1}}));
      s.note_local(u.local_with_halo());
      assign(u, blurred(u));
      exchange_halo(u);
      s.note_local(u.local_with_halo());

      u += 1;
      HaloExchange exchange = start_halo_exchange(u);
      results.push_back(blurred(u));
      u -= results[0];
      exchange.wait();
      s.note_local(u.local_with_halo());

      results.push_back(with_halo(sin(u), halo));
      results.push_back(zeros_like(u));
      results.back() += u;
    });
    results.push_back(u);
    for (const ShardTensor& x : results) {
      s.note(x);
      s.note_local(x.local_with_halo());
    }
  });
}

TEST_CASE("map and stencil work inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const HaloOptions halo = {.width = {1, 1, 2}, .boundary = {Periodic(), Reflect(), Periodic()}};
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = blurred(in[0]);
      const ShardTensor before = u + 1;
      functions().triple(u);

      const ShardTensor cube = stack({u, before, u * before}, 2);
      const ShardTensor a = with_halo(cube, halo);
      const ShardTensor b = zeros_like(a);
      b += sin(cube);
      const ShardTensor out = cube * 2;
      const ShardTensor old_out = roll(out, 1, 0);
      functions().skewed(out, a, b, cube - 1);
      return out + old_out;
    });
    s.note(step({s.field(1)}));
  });
}

TEST_CASE("local_map and redistribute work inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const double own = s.world.rank() + 1;
    const TensorFunction of_parts = [own](Scenario::Inputs parts) {
      return own > 1 ? own * roll(sin(parts[0]), 1, 1) : parts[0] * parts[0];
    };
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      ShardTensor u = local_map(of_parts, {blurred(in[0])});
      u = local_map(s.function(of_parts), {u * in[0]});
      u = blurred(u).redistribute(std::vector(s.mesh.shape().size(), Shard(1)));
      s.note_local((u + 1).full_tensor());
      return blurred(u) * in[0];
    });
    const ShardTensor y = step({x});
    s.note(y);
    sum(y * y).backward();
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("a user's Operator works inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    int calls = 0;
    const Operator steep = {
        .name = "steep",
        .rule = ShardingRule({"mn"}, "mn"),
        .compute =
            [&](const std::vector<Tensor>& inputs, const Tensor& output) {
              ++calls;
              output.copy_from(inputs[0]);
            },
        .gradient = [](Scenario::Inputs inputs,
                       const ShardTensor& gradient) { return std::vector{gradient * inputs[0]}; }};
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = steep({blurred(in[0])});
      EXPECT_EQ(calls, 1);
      return blurred(u * u);
    })({x});
    s.note(y);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);
    EXPECT_EQ(calls, 1);
  });
}

TEST_CASE("a compiled function may use two meshes", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    std::vector<int> reversed = s.mesh.ranks();
    std::ranges::reverse(reversed);
    const ShardSpec other(DeviceMesh::from_ranks(s.world, {-1}, reversed, on_backend()), {7, 10},
                          {Shard(1)});
    ShardTensor u = s.field(1);
    ShardTensor v = s.field(2).redistribute(other);
    s.run([&] {
      for (int i = 0; i < 2; ++i) {
        u = blurred(u);
        v = blurred(v);
        u = u / max(u);
        v = v / min(v);
      }
      if (s.world.size() > 1) EXPECT(s.note_error([&] { u + v; }));
      v = blurred(v + u.redistribute(other));
      u = blurred(u);
    });
    s.note(u);
    s.note(v);
  });
}

TEST_CASE("ranks outside the mesh pass through a compiled function", "[ranks][devices]") {
  Scenario::check(
      [](Scenario& s) {
        std::vector<int> members = s.mesh.ranks();
        members.erase(members.begin());
        const ShardSpec inner(DeviceMesh::from_ranks(s.world, {-1}, members, on_backend()), {7, 10},
                              {Shard(0)});
        const ShardTensor x = s.leaf(1);
        ShardTensor inside;
        const ShardTensor y = s.function([&](Scenario::Inputs in) {
          inside = blurred(blurred(in[0]).redistribute(inner));
          const ShardTensor largest = max(inside);
          inside = inside * largest;
          if (!inner.mesh().is_member()) EXPECT(s.note_error([&] { largest.item<double>(); }));
          return blurred(sin(inside).redistribute(s.spec));
        })({x});
        s.note(inside);
        s.note(y);
        sum(y * y).backward();
        s.note(x.grad(), Scenario::kRounding);
      },
      {2, 3, 4});
}

TEST_CASE("a compiled function takes and returns Partial tensors", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    const ShardTensor columns = sum(u, 0);
    const ShardTensor peaks = max(u, 0);
    std::vector<ShardTensor> results;
    s.run([&] {
      const ShardTensor pending = sum(u * u, 0);
      results = {columns + columns,
                 -columns,
                 columns * 2,
                 columns + 1,
                 sin(columns),
                 roll(columns, 1),
                 -peaks,
                 peaks + peaks,
                 pending,
                 pending - columns,
                 pending * u,
                 slice(pending, 0, 2, 9, 3),
                 sum(pending),
                 max(pending),
                 min(u, 0) * u,
                 pad(pending, {1}, Constant(2)),
                 mean(u, 0),
                 squeeze(slice(u * 2, 0, 6, 7))};
      s.note_error([&] { pending += 1; });
      s.note_error([&] { columns += pending; });
    });
    for (const ShardTensor& x : results) s.note(x, Scenario::kRounding);
    s.note(columns, Scenario::kRounding);
  });
}

TEST_CASE("random draws under compile follow their generators", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const Generator own(9);
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      normal(s.spec);  // A draw counts even if nothing uses it.
      const RandomState saved = Generator::of(s.world).state();
      const ShardTensor noise = normal(s.spec);
      const ShardTensor u = blurred(dropout(in[0], 0.4) + noise);
      Generator::of(s.world).set_state(saved);
      return u + normal(s.spec) * flip(noise) + uniform(s.spec, {.generator = own});
    });
    for (int call = 0; call < 3; ++call) s.note(step({s.field(1)}));
    s.note(uniform(s.spec));
    s.note(uniform(s.spec, {.generator = own}));
  });
}

TEST_CASE("compiled reductions keep their range and their bits", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    std::vector<ShardTensor> rounded;
    std::vector<ShardTensor> exact;
    s.run([&] {
      const ShardTensor huge = (u + 3) * 4e307;
      const ShardTensor ones = astype(u * 0 + 1, DType::kFloat32);
      rounded = {mean(huge), mean(huge, 0), mean(huge, 1), huge / mean(huge), norm(huge / 100)};
      exact = {sum(blurred(u), {}, {.reproducible = true}),
               sum(huge),
               mean(ones * 3e38),
               max(where(u > 0.9, NAN, u)),
               sum(astype(u * 100, DType::kInt8)),
               sum(slice(u, 0, 0, 0)),
               mean(slice(u, 0, 0, 0))};
    });
    const auto average = rounded[0].item<double>();
    EXPECT(average > 8e307 && average < 1.6e308);
    for (const ShardTensor& x : rounded) s.note(x, Scenario::kRounding);
    for (const ShardTensor& x : exact) s.note(x);
  });
}

TEST_CASE("a compiled function may take 200 steps in one call", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction shifts = s.function([](Scenario::Inputs in) {
      ShardTensor u = in[0];
      for (int step = 0; step < 200; ++step) u = blurred(u) + 0.01 * sin(u);
      return u;
    });
    // Each step uses its value three times, so a fused program must not expand it as a tree.
    const TensorFunction chain = s.function([](Scenario::Inputs in) {
      ShardTensor u = in[0];
      for (int step = 0; step < 200; ++step) u = u - (0.0001 * step) * u * u * u;
      return u;
    });
    for (const TensorFunction& fn : {shifts, chain}) {
      const ShardTensor x = s.leaf(1);
      const ShardTensor y = fn({x});
      s.note(y);
      sum(y * y).backward();
      s.note(x.grad(), 1e-10);
    }
    const ShardTensor u = s.field(2);
    s.run([&] {
      for (int step = 0; step < 200; ++step)
        slice(u, 0, 1, -1) += 0.1 * (slice(u, 0, 2) - slice(u, 0, 0, -2));
    });
    s.note(u);
  });
}

}  // namespace
}  // namespace shardtensor::test
