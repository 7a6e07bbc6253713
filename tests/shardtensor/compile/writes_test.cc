// Views, writes in place and pointers behave in a compiled function as they do outside one.

#include <array>
#include <memory>
#include <thread>

#include "shardtensor/core/tensor_state.h"
#include "tests/shardtensor/compile/scenario.h"

namespace shardtensor::test {
namespace {

TEST_CASE("arguments of a compiled function may alias each other", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction step = s.function([](Scenario::Inputs in) {
      const ShardTensor before = in[1] * 2;
      in[0] += roll(in[1], 1, 0);
      return before - in[1] * in[0];
    });
    const ShardTensor u = s.field(1);
    const ShardTensor square = slice(u, 1, 0, 7);
    // The first call has no aliases, so a program that assumed none is cached for the others.
    const std::vector<std::vector<ShardTensor>> calls = {
        {u, s.field(2)},
        {u, u},
        {u, u.detach()},
        {slice(u, 1, 1), slice(u, 1, 0, -1)},
        {slice(u, 0, 0, -1), slice(u, 0, 1)},
        {slice(u, 1, 0, kEnd, 2), slice(u, 1, 1, kEnd, 2)},
        {square, transpose(square)},
        {u, from_local(u.local(), s.spec)}};
    for (const std::vector<ShardTensor>& arguments : calls) {
      s.note(step(arguments));
      s.note(u);
    }
  });
}

TEST_CASE("views made before a compiled call see its writes", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    const ShardTensor rows = slice(u, 0, 2, 6);
    const ShardTensor turned = transpose(u);
    const Tensor& shard = u.local();
    ShardTensor seen;
    s.run([&] {
      u *= 2;
      seen = rows + 1;
      rows -= 3;
      s.note_local(shard);
      assign(slice(turned, 0, 0, 1), 9);
    });
    for (const ShardTensor& x : {u, rows, turned, seen}) s.note(x);
    s.note_local(shard);
  });
}

TEST_CASE("views that a compiled function returns share their storage", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    std::vector<ShardTensor> all;
    s.run([&] {
      const ShardTensor v = blurred(u);
      const ShardTensor hidden = v * v;
      all = {slice(u, 0, 1, 5),
             v,
             v,
             slice(v, 1, 0, kEnd, 3),
             transpose(v),
             unsqueeze(v, 0),
             v.detach(),
             slice(hidden, 0, 0, 4),
             slice(hidden, 0, 2, 7)};
    });
    all.push_back(u);
    for (const ShardTensor& written : all) {
      written += 1;
      for (const ShardTensor& x : all) s.note(x);
    }
  });
}

TEST_CASE("copies that a compiled function returns share nothing", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    std::vector<ShardTensor> all;
    s.run([&] {
      all = {clone(u),         u * 1,  u + 0,  roll(u, 0, 0), pad(u, {0, 0}), astype(u, u.dtype()),
             concatenate({u}), sin(u), sin(u), zeros(s.spec), zeros(s.spec),  u};
    });
    for (size_t i = 0; i < all.size(); ++i) all[i] += static_cast<double>(i);
    for (const ShardTensor& x : all) s.note(x);
  });
}

TEST_CASE("writes in a compiled function take effect in their order", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    const ShardTensor v = s.field(2);
    const ShardTensor narrow = zeros(s.spec, DType::kFloat16);
    std::vector<ShardTensor> reads;
    s.run([&] {
      reads.push_back(blurred(u));
      assign(u, blurred(u));
      reads.push_back(max(u));
      slice(u, 0, 1) += slice(u, 0, 0, -1);
      slice(u, 1, 0, -1) -= slice(u, 1, 1);
      assign(slice(u, 0, 0, 1), slice(u, 0, -1));
      assign(slice(u, 1, 0, kEnd, 3), 0);
      reads.push_back(u * v);

      const ShardTensor old_u = clone(u);
      assign(u, v);
      assign(v, old_u);
      exp(v, v);
      where(u > 0, v, u, u);
      u -= slice(u, 0, 2, 3);

      // The value is rounded to the target's dtype before it is read again.
      assign(narrow, u / 3);
      reads.push_back(narrow * v);

      const ShardTensor temporary = empty(s.spec);
      assign(slice(temporary, 0, 0, 3), 1);
      assign(slice(temporary, 0, 3), slice(v, 0, 0, 4));
      reads.push_back(blurred(temporary));
    });
    for (const ShardTensor& x : reads) s.note(x);
    for (const ShardTensor& x : {u, v, narrow}) s.note(x);
  });
}

TEST_CASE("copies refuse writes under compile as they do without it", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    ShardTensor flipped;
    ShardTensor orphan;
    s.run([&] {
      EXPECT(s.note_error([&] { flip(u, 0) += 1; }));
      EXPECT(s.note_error([&] { assign(select(u, 1, 2), 0); }));
      const ShardTensor v = u * 2;
      EXPECT(s.note_error([&] { slice(flip(v, 1), 0, 1, 3) += 1; }));
      EXPECT(s.note_error([&] { split(v, 2, 1)[0] += 1; }));
      flipped = flip(u, 0);
      // The program no longer holds the source of this copy, so it may be written.
      orphan = flip(u * 3, 0);
      EXPECT(!s.note_error([&] { orphan += 1; }));
    });
    EXPECT(s.note_error([&] { flipped += 1; }));
    EXPECT(!s.note_error([&] { orphan += 1; }));
    for (const ShardTensor& x : {u, flipped, orphan}) s.note(x);
  });
}

TEST_CASE("borrowed memory may be changed or freed inside a compiled function", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const Shape local_shape = s.spec.local_box().shape;
    const ShardTensor u = s.field(1);
    std::vector<ShardTensor> results;
    s.run([&] {
      auto cells = std::make_unique<Values>(local_shape.numel() + 1, 1.0 + s.world.rank());
      auto row = std::make_unique<Values>(10, 0.5);
      {
        const ShardTensor borrowed = from_local(borrow(cells->data(), local_shape), s.spec);
        results.push_back(blurred(borrowed * u) + borrow(row->data(), {10}));
        std::ranges::fill(*cells, 7);
        std::ranges::fill(*row, -3);
        results.push_back(blurred(borrowed) * borrow(row->data(), {10}));

        // A write by an operator is in the memory as soon as the operator returns.
        borrowed += blurred(u);
        s.note_local(from_vector(*cells, {cells->size()}));
        results.push_back(flip(borrowed, 0) * 2);
      }
      std::ranges::fill(*cells, NAN);
      cells.reset();
      row.reset();
      results.push_back(results[0] + results[1]);
    });
    for (const ShardTensor& x : results) s.note(x);
  });
}

TEST_CASE("pointers stay current inside a compiled function", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const int64_t count = s.spec.local_box().shape.numel();
    const ShardTensor u = s.field(1);
    double* const taken_before = u.local().data<double>();
    std::vector<ShardTensor> results;
    s.run([&] {
      const ShardTensor v = blurred(u);
      std::fill_n(taken_before, count, 3);
      results.push_back(v + u);

      double* const taken_inside = v.local().data<double>();
      results.push_back(blurred(v));
      for (int64_t i = 0; i < count; ++i) taken_inside[i] += 1;
      results.push_back(blurred(v));

      v *= 2;
      u += v;
      s.note_local(from_vector(Values(taken_inside, taken_inside + count), {count}));
      s.note_local(from_vector(Values(taken_before, taken_before + count), {count}));
    });
    for (const ShardTensor& x : results) s.note(x);
  });
}

TEST_CASE("a plain Tensor may be overwritten after a compiled function has used it",
          "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    const Tensor& shard = u.local();
    const Tensor other = s.field(2).local();
    const Tensor row = Tensor::zeros({10}, DType::kFloat64, s.mesh.device());
    ShardTensor total = zeros(s.spec);
    s.run([&] {
      for (int i = 1; i <= 3; ++i) {
        row.fill(i);
        total = total + blurred(u) * row;
        i == 1 ? shard.copy_from(other) : shard.fill(i);
      }
    });
    s.note(total);
  });
}

TEST_CASE("a compiled function may shift a history in place many times", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor history = uniform(ShardSpec(s.mesh, {3, 50}, s.spec.placements()));
    s.run([&] {
      for (int step = 0; step < 40; ++step) {
        assign(slice(history, 1, 1), clone(slice(history, 1, 0, -1)));
        assign(slice(history, 1, 0, 1), step);
      }
    });
    s.note(history);
  });
}

TEST_CASE("a compiled write of bools stays within its target", "[ranks]") {
  Scenario::check(
      [](Scenario& s) {
        const auto values = [&](int64_t columns) {
          return uniform(ShardSpec(s.mesh, {5, columns}, {Shard(0)}), {.dtype = DType::kFloat32});
        };
        const ShardTensor x = values(1024);
        const std::array factors = {values(1), values(1), values(1)};
        const ShardTensor mask = values(1040) < 0.8;
        s.run([&] {
          const ShardTensor part = slice(mask, 1, 0, 1024);
          logical_and(part, (x - factors[0]) * factors[1] < factors[2], part);
        });
        s.note(mask);
        s.run([&] { less((x - factors[0]) * factors[1], factors[2], slice(mask, 1, 0, 1024)); });
        s.note(mask);
      },
      {1, 2});
}

TEST_CASE("a compiled read comes before an optimizer's or an exchange's write", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor weight = s.leaf(1);
    nn::Adam adam({{"weight", weight}});
    sum(weight * weight).backward();
    adam.step();
    const ShardTensor field =
        with_halo(s.field(2), {.width = {1, 0}, .boundary = {Periodic(), Periodic()}});
    field += 1;
    const DeviceMesh own = internal::own_mesh(s.mesh);
    const ShardTensor padded = internal::wrap(
        ShardSpec(own, field.local_with_halo().shape(), {Replicate()}), field.local_with_halo());
    std::vector<ShardTensor> before;
    ShardTensor old_ghosts;
    s.run([&] {
      for (const auto& [name, state] : adam.state_dict()) before.push_back(clone(state));
      adam.step();
      old_ghosts = clone(padded);
      exchange_halo(field);
    });
    for (const ShardTensor& state : before) s.note(state);
    s.note_local(old_ghosts.local());
  });
}

TEST_CASE("a compiled step updates a column-major field in place", "[ranks]") {
  Scenario::check([](Scenario& s) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const ShardSpec spec(s.mesh, {70, 45}, s.spec.placements());
      const Shape shape = spec.local_box().shape;
      const Tensor memory = Tensor::empty({shape[1], shape[0]}, dtype);
      const ShardTensor u = from_local(memory.transpose(0, 1), spec);
      assign(u, uniform(spec, {.dtype = dtype}));
      ShardTensor row_sums;
      s.run([&] { assign(u, blurred(u)); });
      s.run([&] { row_sums = max(blurred(u), 1); });
      s.note(u);
      s.note(row_sums);
    }
  });
}

TEST_CASE("other threads may read a result inside a compiled function", "[ranks]") {
  Scenario::check(
      [](Scenario& s) {
        const ShardTensor x = s.field(1);
        std::array<Tensor, 3> seen;
        ShardTensor nested;
        s.run([&] {
          const ShardTensor y = sin(x) * 2;
          std::vector<std::jthread> threads;
          threads.reserve(seen.size());
          for (Tensor& values : seen) threads.emplace_back([&] { values = y.local().clone(); });
          threads.clear();
          const ShardTensor z = y + 1;
          std::jthread([&] { s.run([&] { nested = z * z; }); }).join();
        });
        for (const Tensor& values : seen) s.note_local(values);
        s.note(nested);
      },
      {1});
}

TEST_CASE("compile throws if a large input changes through an old pointer", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    const ShardTensor x = zeros(ShardSpec(mesh, {100000}, {Shard(0)}), DType::kFloat64);
    auto* const elements = x.local().data<double>();
    bool writes = false;
    const auto step = compile([&] {
      const ShardTensor y = x + 1;
      if (writes) elements[777] = 5;
      return y + x;
    });
    for (int call = 0; call < 5; ++call) step();
    writes = true;
    const std::optional<Error> error = error_of([&] { step(); });
    EXPECT(error && std::string(error->what()).find("through a pointer") != std::string::npos);
  });
}

}  // namespace
}  // namespace shardtensor::test
