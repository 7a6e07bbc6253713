// A compiled function is called as the function is, throws what it throws, and lets one rank do
// work of its own.

#include <memory>
#include <stdexcept>
#include <tuple>

#include "tests/shardtensor/compile/scenario.h"

namespace shardtensor::test {
namespace {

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

    const auto shifted = compile([](const ShardTensor& a, const Shape& by) { return roll(a, by); });
    EXPECT_EQ(values_in(shifted(x, {1})), {4, 1, 2, 3});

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

}  // namespace
}  // namespace shardtensor::test
