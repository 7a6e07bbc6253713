// `compile` changes the speed of a function, and never its meaning.

#include <memory>
#include <stdexcept>
#include <tuple>

#include "tests/shardtensor/compile/comparison.h"
#include "tests/support/functions.h"

namespace shardtensor::test {
namespace {

/// A scenario runs twice, and compiles its functions the second time. What it notes has to agree.
class Scenario {
 public:
  using Inputs = const std::vector<ShardTensor>&;
  static constexpr double kRounding = 1e-12;

  /// The fields have uneven shards, of which one is empty on 3 ranks. 4 ranks make a 2x2 mesh.
  static void check(const std::function<void(Scenario&)>& fn,
                    std::initializer_list<int> rank_counts = {1, 2, 3, 4}) {
    on_ranks(rank_counts, [&](World& ranks) {
      const ShardSpec layout = uneven_spec(ranks);
      Scenario plain(layout, /*compiles=*/false);
      Scenario compiled(layout, /*compiles=*/true);
      for (Scenario* scenario : {&plain, &compiled}) {
        set_context(scenario->compiles_ ? "with compile" : "without compile");
        manual_seed(ranks, 5);
        fn(*scenario);
      }
      EXPECT_EQ(compiled.notes_.size(), plain.notes_.size());
      for (size_t i = 0; i < std::min(plain.notes_.size(), compiled.notes_.size()); ++i) {
        const Note& note = plain.notes_[i];
        const std::string difference =
            first_difference(compiled.notes_[i].tensor, note.tensor, note.tolerance);
        record(difference.empty(), __FILE__, note.line, "the compiled result " + difference);
      }
    });
  }

  /// Returns a field of 7 by 10 values between -1 and 1.
  ShardTensor field(int seed) const {
    return uniform(spec, {.low = -1, .generator = Generator(seed)});
  }
  ShardTensor leaf(int seed) const { return field(seed).set_requires_grad(); }

  /// These return `fn` or call it, compiled or not.
  TensorFunction function(const TensorFunction& fn) const { return compiles_ ? compile(fn) : fn; }
  void run(const std::function<void()>& fn) const { compiles_ ? compile(fn)() : fn(); }

  /// Notes a tensor, which is collective. Its bits have to agree unless there is a `tolerance`.
  void note(const ShardTensor& x, double tolerance = 0, int line = __builtin_LINE()) {
    notes_.push_back({TensorRecord(x), tolerance, line});
  }
  /// Notes values that only this rank has.
  void note_local(const Tensor& values, int line = __builtin_LINE()) {
    note({}, 0, line);
    notes_.back().tensor.values = values.to(Device::cpu());
  }
  /// Notes the message of what `fn` throws, and returns whether it threw.
  bool note_error(const std::function<void()>& fn, int line = __builtin_LINE()) {
    const std::optional<Error> error = error_of(fn);
    note({}, 0, line);
    notes_.back().tensor.description = error ? error->what() : "no error";
    return error.has_value();
  }

  bool is_last_rank() const { return world.rank() == world.size() - 1; }

  const ShardSpec spec;
  const DeviceMesh mesh = spec.mesh();
  const World world = mesh.world();

 private:
  struct Note {
    TensorRecord tensor;
    double tolerance;
    int line;
  };

  Scenario(ShardSpec layout, bool compiles) : spec(std::move(layout)), compiles_(compiles) {}

  static ShardSpec uneven_spec(const World& ranks) {
    const MeshOptions options = {.backend = backend(), .timeout = std::chrono::minutes(1)};
    if (ranks.size() == 4) {
      return ShardSpec(DeviceMesh(ranks, {2, 2}, options), {7, 10}, {Shard(0), Shard(1)},
                       {{5, 2}, {3, 7}});
    }
    const std::vector<std::vector<int64_t>> rows = {{7}, {5, 2}, {4, 0, 3}};
    return ShardSpec(DeviceMesh(ranks, {ranks.size()}, options), {7, 10}, {Shard(0)},
                     {rows[ranks.size() - 1], {10}});
  }

  bool compiles_;
  std::vector<Note> notes_;
};

ShardTensor blurred(const ShardTensor& u) {
  return 0.5 * u + 0.2 * (roll(u, 1, 0) + roll(u, -1, 0)) + 0.1 * roll(u, 1, 1);
}

// Signatures.

TEST_CASE("compile takes functions of any signature", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3, 4});

    const auto pair = compile(
        [](const ShardTensor& a, double factor) { return std::tuple{a * factor, roll(a, 1) + 1}; });
    const auto [scaled, rolled] = pair(x, 2.0);
    EXPECT_EQ(values_in(scaled), {2, 4, 6, 8});
    EXPECT_EQ(values_in(rolled), {5, 2, 3, 4});

    const auto of_vector = compile([](const std::vector<ShardTensor>& in) {
      return std::vector{in[0] + in[1], in[0], in[0] * in[1]};
    });
    const std::vector<ShardTensor> results = of_vector({x, scaled});
    EXPECT_EQ(values_in(results[0]), {3, 6, 9, 12});
    EXPECT_EQ(values_in(results[1]), {1, 2, 3, 4});
    EXPECT_EQ(values_in(results[2]), {2, 8, 18, 32});

    EXPECT_EQ(compile([](const ShardTensor& a) { return sum(a * a).item<double>(); })(x), 30);
    EXPECT(!compile([] { return ShardTensor(); })().defined());
    EXPECT_EQ(values_in(compile([&](std::unique_ptr<int> n) { return x * *n; })(
                  std::make_unique<int>(3))),
              {3, 6, 9, 12});

    compile([](const ShardTensor& a) { a += flip(a); })(x);
    EXPECT_EQ(values_in(x), {5, 5, 5, 5});
    ShardTensor handle = x;
    const auto rebinds = compile([](ShardTensor& a) -> ShardTensor& { return a = a + 1; });
    EXPECT(&rebinds(handle) == &handle);
    EXPECT_EQ(values_in(handle), {6, 6, 6, 6});

    const auto counts = compile([calls = 0](const ShardTensor& a) mutable { return a * ++calls; });
    counts(x);
    EXPECT_EQ(values_in(counts(x)), {10, 10, 10, 10});
  });
}

// Captured values and branches.

TEST_CASE("a compiled function sees the current values of what it captures", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    double factor = 0;
    int shift = 0;
    ShardTensor other = s.field(2);
    const Tensor row = Tensor::zeros({10}, DType::kFloat64, s.mesh.device());
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      return factor * roll(in[0], shift, 0) + pow(other * other, factor) + row;
    });
    // Some of these numbers allow shortcuts that the others do not.
    for (const double number : {0.0, 1.0, 2.0, 0.5, -1.0, -0.0, 0.37, HUGE_VAL}) {
      factor = number;
      s.note(step({s.field(1)}));
      shift += 2;
      row.fill(shift);
      if (shift % 4 == 0) other = s.field(shift);
      other *= 1.25;
    }
  });
}

TEST_CASE("a compiled function follows the dtypes and layouts of each call", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction step = s.function([](Scenario::Inputs in) { return blurred(in[0]) * 3; });
    const ShardTensor u = s.field(1) * 50;
    for (const DType dtype : all_dtypes()) s.note(step({astype(u, dtype)}));
    s.note(step({transpose(u)}));
    s.note(step({slice(u, 0, 1, 6, 2)}));
    s.note(step({slice(u, 0, 2, 3)}));
    s.note(step({slice(u, 1, 0, 0)}));
    s.note(step({u.redistribute(std::vector(s.mesh.shape().size(), Replicate()))}));
  });
}

TEST_CASE("a compiled function branches on item", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction step = s.function([](Scenario::Inputs in) {
      ShardTensor u = blurred(in[0]);
      if (min(u).item<double>() > 0) return u - 3;
      while (max(abs(u)).item<double>() > 0.1) u = 0.5 * blurred(u);
      return u;
    });
    s.note(step({s.field(1)}));
    s.note(step({s.field(1) + 2}));
    s.note(step({s.field(2) * 40}));
  });
}

// Work that only one rank does.

/// Only the last rank calls `read` on a pending value, and then all ranks do several things.
void check_read_on_one_rank(
    const std::function<Tensor(const ShardTensor&, const ShardTensor&)>& read) {
  Scenario::check([&](Scenario& s) {
    const std::vector<std::function<ShardTensor(const ShardTensor&)>> sequels = {
        [](const ShardTensor& u) { return u; },
        [](const ShardTensor& u) { return blurred(blurred(u)); },
        [](const ShardTensor& u) { return blurred(u + normal(u.spec())); },
        [](const ShardTensor& u) { return u / max(blurred(u)); },
        [](const ShardTensor& u) { return cumsum(u > 0, 0); },
        [](const ShardTensor& u) {
          u.mesh().world().agree([] {});
          return blurred(u);
        }};
    for (const auto& sequel : sequels) {
      const TensorFunction step = s.function([&](Scenario::Inputs in) {
        const ShardTensor u = blurred(in[0]);
        const ShardTensor largest = max(u);
        if (s.is_last_rank()) s.note_local(read(u, largest));
        return sequel(u) - largest;
      });
      s.note(step({s.field(1)}));
      s.note(step({s.field(2)}));
    }
  });
}

TEST_CASE("one rank alone may call item in a compiled function", "[ranks][devices]") {
  check_read_on_one_rank([](const ShardTensor& /*u*/, const ShardTensor& largest) {
    return from_vector({largest.item<double>()}, {1});
  });
}

TEST_CASE("one rank alone may call local in a compiled function", "[ranks][devices]") {
  check_read_on_one_rank(
      [](const ShardTensor& u, const ShardTensor& /*largest*/) { return u.local(); });
}

TEST_CASE("one rank alone may compute for itself in a compiled function", "[ranks][devices]") {
  check_read_on_one_rank([](const ShardTensor& u, const ShardTensor& largest) {
    return (sin(u) * largest + full(u.spec(), 3.0)).local();
  });
}

TEST_CASE("one rank alone may write to its shard in a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = blurred(in[0]);
      const ShardTensor before = blurred(u);
      if (s.is_last_rank()) u.local().fill(4);
      if (s.world.rank() == 0) in[0].local().fill(-2);
      return before + blurred(u) * blurred(in[0]);
    });
    s.note(step({s.field(1)}));
  });
}

TEST_CASE("one rank alone may call compile on work of its own", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction square = s.function([](Scenario::Inputs in) { return in[0] * in[0]; });
    const TensorFunction step = s.function([](Scenario::Inputs in) { return blurred(in[0]); });
    const ShardTensor u = s.field(1);
    if (s.is_last_rank()) s.note_local(square({u}).local());
    s.note(step({square({u})}));
  });
}

TEST_CASE("ranks that use different numbers or shifts under compile get an error", "[ranks]") {
  using Step = std::function<ShardTensor(const ShardTensor& u, bool is_root)>;
  const std::vector<std::pair<std::string, Step>> steps = {
      {"a number before a shift",
       [](const ShardTensor& u, bool is_root) { return roll(u * (is_root ? 0.5 : 0.25), 1); }},
      {"a number after a shift",
       [](const ShardTensor& u, bool is_root) { return roll(u, 1) * (is_root ? 0.5 : 0.25); }},
      {"a number before a sum",
       [](const ShardTensor& u, bool is_root) { return sum(u + (is_root ? 1 : 2)); }},
      {"a number in a write", [](const ShardTensor& u, bool is_root) { return u += is_root; }},
      {"an operator",
       [](const ShardTensor& u, bool is_root) { return roll(is_root ? sin(u) : cos(u), 1); }},
      {"the size of a shift",
       [](const ShardTensor& u, bool is_root) { return u + roll(u, is_root ? 1 : 2); }},
      {"the direction of a shift",
       [](const ShardTensor& u, bool is_root) { return u + roll(u, is_root ? 1 : -1); }}};
  on_ranks({2}, [&](World& world) {
    for (const auto& [name, step] : steps) {
      set_context(name);
      const DeviceMesh mesh(world, {2}, {.backend = backend(), .timeout = std::chrono::minutes(1)});
      const ShardTensor u = along(mesh, {1, 2, 3, 4, 5, 6, 7, 8});
      const auto compiled = compile(step);
      const std::optional<Error> error = error_of([&] { sum(compiled(u, world.rank() == 0)); });
      record(error && error->code() == ErrorCode::kMismatch, __FILE__, __LINE__,
             error ? error->what() : "nothing was thrown");
    }
  });
}

// Views and writes.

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
    const Tensor shard = u.local();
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

// Errors and guards.

TEST_CASE("an error can be caught inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = blurred(in[0]);
      const ShardTensor whole = astype(u * 9, DType::kInt8);
      EXPECT(s.note_error([&] { u + slice(u, 1, 0, 3); }));
      EXPECT(s.note_error([&] { roll(u, 1, 2); }));
      EXPECT(s.note_error([&] { slice(u, 0, 0, 3, 0); }));
      EXPECT(s.note_error([&] { pad(u, {1}); }));
      EXPECT(s.note_error([&] { pad(whole, {1, 1}, Constant(0.5)); }));
      EXPECT(s.note_error([&] { whole + 1000; }));
      EXPECT(s.note_error([&] { whole += u; }));
      EXPECT(s.note_error([&] { pow(whole, -1); }));
      EXPECT(s.note_error([&] { invert(u); }));
      EXPECT(s.note_error([&] { erf(complex(u, u)); }));
      EXPECT(s.note_error([&] { max(slice(u, 0, 0, 0)); }));
      EXPECT(s.note_error([&] { u.item<double>(); }));
      EXPECT(s.note_error([&] { u + ShardTensor(); }));
      EXPECT(s.note_error([&] { dropout(u, 2); }));
      return blurred(u) + whole + uniform(s.spec);
    });
    s.note(step({s.field(1)}));
  });
}

TEST_CASE("an error passes through a compiled function and keeps its earlier writes",
          "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor u = s.field(1);
    ShardTensor escaped;
    int failure = 0;
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      assign(in[0], blurred(in[0]) + uniform(s.spec));
      escaped = blurred(in[0]);
      if (failure == 1) return in[0] + transpose(in[0]);
      if (failure == 2) throw std::logic_error("the program's own");
      return in[0] * 2;
    });
    failure = 1;
    EXPECT(s.note_error([&] { step({u}); }));
    s.note(u);
    s.note(escaped);

    failure = 2;
    std::string message;
    try {
      step({u});
    } catch (const std::logic_error& error) {
      message = error.what();
    }
    EXPECT_EQ(message, "the program's own");
    s.note(escaped);

    failure = 0;
    s.note(step({u}));
    s.note(blurred(u));
  });
}

TEST_CASE("no_communication works inside and around a compiled function", "[ranks][devices]") {
  Scenario::check(
      [](Scenario& s) {
        const ShardTensor u = s.field(1);
        ShardTensor result;
        s.run([&] {
          // This shift is still pending when the guard begins, and when the value is needed.
          const ShardTensor v = blurred(u);
          {
            const no_communication guard;
            result = v * u + 1;
            EXPECT(s.note_error([&] { roll(result, 1, 0); }));
            EXPECT(s.note_error([&] { sum(result); }));
            EXPECT(s.note_error([&] { slice(u, 0, 1) + slice(u, 0, 0, -1); }));
            s.note_local(result.local());
          }
          result = blurred(result);
        });
        s.note(result);
        {
          const no_communication guard;
          s.run([&] { result = sin(u) * result; });
          EXPECT(s.note_error([&] { s.run([&] { result = blurred(u); }); }));
        }
        s.note(result);
      },
      {2, 3, 4});
}

TEST_CASE("no_grad works inside and around a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const TensorFunction step = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = blurred(in[0] * in[0]);
      ShardTensor constant;
      {
        const no_grad guard;
        constant = exp(u);
        // The value is first needed here, and has to keep its gradient.
        s.note_local(u.local());
      }
      EXPECT(!constant.requires_grad());
      return u * constant + sin(u).detach() * in[0];
    });
    const ShardTensor y = step({x});
    s.note(y);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);

    s.run([&] {
      EXPECT(s.note_error([&] { x += 1; }));
      const no_grad guard;
      x += 1;
    });
    const no_grad guard;
    s.note(step({x}));
  });
}

// Memory that the program can reach by itself.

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
    const Tensor shard = u.local();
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

// The rest of the library.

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

// Gradients.

TEST_CASE("compiled functions nest", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction inner =
        s.function([](Scenario::Inputs in) { return blurred(sin(in[0])); });
    const TensorFunction failing =
        s.function([](Scenario::Inputs in) { return roll(in[0], 1, 5); });
    TensorFunction outer;
    int depth = 0;
    outer = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = inner({in[0] * 2});
      EXPECT(s.note_error([&] { failing({u}); }));
      return ++depth < 3 ? outer({u}) * u : s.function(inner)({u});
    });
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = outer({x});
    s.note(y);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("checkpoint works inside and around a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor rate = s.leaf(2);
    const TensorFunction step = [rate](Scenario::Inputs in) {
      return blurred(tanh(dropout(in[0], 0.2)) * rate);
    };
    const TensorFunction with_sum = [step](Scenario::Inputs in) {
      const ShardTensor u = step(in);
      return u - mean(u * u);
    };
    for (const TensorFunction& body : {step, with_sum}) {
      const TensorFunction inside =
          s.function([body](Scenario::Inputs in) { return sin(checkpoint(body, {in[0] * 2})); });
      const TensorFunction around = [compiled = s.function(body)](Scenario::Inputs in) {
        return checkpoint(compiled, in);
      };
      const TensorFunction both = s.function(
          [=](Scenario::Inputs in) { return checkpoint(inside, {around({blurred(in[0])})}); });
      for (const TensorFunction& fn : {inside, around, both}) {
        const ShardTensor x = s.leaf(1);
        const ShardTensor y = fn({fn({x})});
        s.note(y, Scenario::kRounding);
        sum(y * y).backward();
        s.note(x.grad(), Scenario::kRounding);
        s.note(rate.grad(), Scenario::kRounding);
      }
    }
  });
}

TEST_CASE("backward, grad and jvp work inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor outside = exp(x);
    std::vector<ShardTensor> results;
    s.run([&] {
      sum(blurred(outside * x) * x).backward();
      results.push_back(x.grad() * 2);

      const ShardTensor middle = sin(x);
      const ShardTensor loss = sum(blurred(middle) * middle);
      const std::vector<ShardTensor> slopes = grad(loss, {x, middle}, {.create_graph = true});
      results.push_back(slopes[1]);
      results.push_back(grad(sum(slopes[0] * slopes[0]), {x})[0]);

      const ShardTensor made_inside = blurred(x.detach()).set_requires_grad();
      mean(made_inside * made_inside).backward();
      results.push_back(made_inside.grad());

      const auto square = [](const ShardTensor& p) { return blurred(p * p); };
      results.push_back(jvp(square, x.detach() + 1, cos(x.detach())).tangent * 3);
    });
    for (const ShardTensor& result : results) s.note(result, Scenario::kRounding);
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("grad reaches each tensor that a compiled function hands out", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor unused = s.leaf(2);
    ShardTensor middle;
    ShardTensor aside;
    ShardTensor constant;
    ShardTensor loss;
    s.run([&] {
      middle = sin(x);
      aside = middle * unused;
      constant = s.field(3) * 2;
      loss = sum(blurred(middle * constant) * middle);
    });
    EXPECT(!constant.requires_grad());
    for (const ShardTensor& slope : grad(loss, {middle, x, unused}, {.retain_graph = true}))
      s.note(slope, Scenario::kRounding);
    loss.backward();
    EXPECT(!unused.grad().defined());
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("independent results of a compiled function have a backward each", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = s.leaf(2);
    ShardTensor first;
    ShardTensor second;
    s.run([&] {
      first = sum(sin(x) * x);
      second = sum(exp(y) * x);
    });
    first.backward();
    EXPECT(!y.grad().defined());
    second.backward();
    s.note(x.grad(), Scenario::kRounding);
    s.note(y.grad(), Scenario::kRounding);
  });
}

TEST_CASE("a second backward through a compiled function needs retain_graph", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor loss =
        s.function([](Scenario::Inputs in) { return sum(blurred(sin(in[0])) * in[0]); })({x});
    loss.backward({.retain_graph = true});
    s.note(x.grad(), Scenario::kRounding);
    loss.backward();
    s.note(x.grad(), Scenario::kRounding);
    EXPECT_ERROR(loss.backward(), "retain_graph");

    // These operators save nothing, so whatever holds for them without compile holds with it.
    const ShardTensor y = s.leaf(2);
    const ShardTensor linear =
        s.function([](Scenario::Inputs in) { return sum(in[0] + roll(in[0], 1, 0)); })({y});
    linear.backward();
    s.note(full(s.spec, error_of([&] { linear.backward(); }).has_value()));
    s.note(y.grad(), Scenario::kRounding);
  });
}

TEST_CASE("overwriting a tensor before backward does the same under compile", "[ranks][devices]") {
  struct Case {
    ShardTensor (*fn)(const ShardTensor&);
    bool overwrites_output;
    bool throws;
  };
  // A fused gradient recomputes from the inputs, even those that no operator would have saved.
  const std::vector<Case> cases = {
      {[](const ShardTensor& u) { return sin(u) + 1; }, false, true},
      {[](const ShardTensor& u) { return sin(u + 1); }, false, false},
      {[](const ShardTensor& u) { return exp(u); }, false, false},
      {[](const ShardTensor& u) { return blurred(u); }, false, false},
      {[](const ShardTensor& u) { return pow(blurred(u), 3); }, false, false},
      {[](const ShardTensor& u) { return exp(u); }, true, true},
      {[](const ShardTensor& u) { return exp(u) + 1; }, true, false}};
  Scenario::check([&](Scenario& s) {
    for (const Case& each : cases) {
      for (const bool is_inside : {false, true}) {
        const ShardTensor x = s.leaf(1);
        const ShardTensor u = clone(x);
        ShardTensor y;
        const auto overwrite = [&] { (each.overwrites_output ? y : u).detach() *= 3; };
        s.run([&] {
          y = each.fn(u);
          if (is_inside) overwrite();
        });
        if (!is_inside) overwrite();
        const std::optional<Error> error = error_of([&] { sum(y).backward(); });
        EXPECT_EQ(error.has_value(), each.throws);
        if (!error) s.note(x.grad(), Scenario::kRounding);
      }
    }
  });
}

TEST_CASE("a write through a pointer before backward does the same under compile", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor offset = s.field(2);
    const ShardTensor y =
        s.function([&](Scenario::Inputs in) { return sin(blurred(in[0] + offset)); })({x});
    std::fill_n(offset.local().data<double>(), offset.local().numel(), 9);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("a compiled function may take an optimiser's step", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor target = s.field(3);
    const ShardTensor weight = s.leaf(1);
    const ShardTensor by_hand = s.leaf(2);
    nn::Adam optimizer({{"weight", weight}}, {.learning_rate = 0.05});
    const TensorFunction train = s.function([&](Scenario::Inputs in) {
      optimizer.zero_grad();
      by_hand.clear_grad();
      mean(pow(blurred(weight * by_hand) - in[0], 2)).backward();
      const ShardTensor before = weight.detach() * 1;
      optimizer.step();
      const no_grad guard;
      by_hand -= 0.5 * by_hand.grad();
      return weight - before;
    });
    for (int step = 0; step < 4; ++step) s.note(train({target}), 1e-9);
    s.note(weight, 1e-9);
    s.note(by_hand, 1e-9);
  });
}

}  // namespace
}  // namespace shardtensor::test
