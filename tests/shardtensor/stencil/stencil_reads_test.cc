// This file is built as a user's release is: at -O2 and with NDEBUG. The unchecked loops run only
// where the optimiser has proved them safe, so less optimisation would leave them untested.

#include <array>
#include <cmath>
#include <complex>
#include <limits>
#include <optional>
#include <stdexcept>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

ShardTensor ones_on(const World& world) {
  return full(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {8, 200}, {Shard(0)}), 1.0);
}

// Returns a field that is 0, but for `value` in the last cell of every row.
ShardTensor marking_last_cells(const ShardTensor& model, double value) {
  return from_function<double>(model.spec(),
                               [=](const Shape& i) { return i[1] == 199 ? value : 0.0; });
}

TEST_CASE("a read beyond the halo or into an unfilled corner throws", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor ones = ones_on(world);
    const ShardTensor u = with_halo(ones, {.width = {{1, 2}, 1}, .corners = false});
    const ShardTensor out = empty_like(u);
    const auto read = [&](int64_t y, int64_t x) {
      stencil<double>(out, u, [=](At<double> at) noexcept { return at(y, x); });
    };
    EXPECT_ERROR(read(-2, 0), "stencil", "at(-2, 0)", "ghost width 1", "dimension 0", "at least 2");
    EXPECT_ERROR(read(0, std::numeric_limits<int64_t>::min()), "ghost width 1", "dimension 1");
    EXPECT_ERROR(read(1, 1), "corner");
    EXPECT_ERROR(stencil<double>(out, u, [](At<double> at) { return at(0); }), "1 offsets",
                 "2 dimensions");
    EXPECT_ERROR(stencil<double>(out, u, [](At<double> at) { return at(0, 0, 0); }), "3 offsets");
    read(2, 0);
    EXPECT_EQ(sum(out).item<int>(), 6 * 200);
  });
}

TEST_CASE("reading neighbours of an operator's result says how to keep ghost cells", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const HaloOptions torus = {.width = {1, 1}, .boundary = {Periodic(), Periodic()}};
    const ShardTensor u = with_halo(ones_on(world), torus);
    const ShardTensor k = zeros_like(u);
    const auto laplacian = [](At<double> a, At<double> kappa) {
      return kappa(0, 0) * (a(-1, 0) + a(1, 0) + a(0, -1) + a(0, 1) - 4 * a(0, 0));
    };
    EXPECT_ERROR(stencil<double>(k, u + 0.05 * u, u, laplacian), "input 0 has no ghost cells",
                 "with_halo", "assign");
    EXPECT_ERROR(stencil<double>(k, u + u, u + u, laplacian), "input 0 has no ghost cells");
    stencil<double>(k, with_halo(u + 0.05 * u, torus), u * 1.0, laplacian);
    EXPECT(max(abs(k)).item<double>() < 1e-15);
  });
}

TEST_CASE("a stray read throws when only a branch or the data lead to it", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor u = with_halo(
        ones_on(world), {.width = {1, 1}, .boundary = {Periodic(), Periodic()}, .corners = false});
    const ShardTensor out = empty_like(u);
    const auto throws_if_marked = [&](double mark, const char* words, auto fn) {
      stencil<double>(out, u, marking_last_cells(u, 0), fn);
      EXPECT_EQ(min(out).item<double>(), 1.0);
      EXPECT_ERROR(stencil<double>(out, u, marking_last_cells(u, mark), fn), words);
    };
    throws_if_marked(1, "at(0, 2)",
                     [](At<double> a, At<double> m) { return m(0, 0) > 0 ? a(0, 2) : a(0, 1); });
    throws_if_marked(1, "corner",
                     [](At<double> a, At<double> m) { return m(0, 0) > 0 ? a(1, 1) : a(1, 0); });
    throws_if_marked(1, "input 1 has no ghost cells",
                     [](At<double> a, At<double> m) { return m(0, 0) > 0 ? m(1, 0) : a(1, 0); });
    throws_if_marked(1, "1 offsets",
                     [](At<double> a, At<double> m) { return m(0, 0) > 0 ? a(1) : a(1, 0); });
    throws_if_marked(1, "at(-2, 0)", [](At<double> a, At<double> m) {
      if (m(0, 0) <= 0) return std::sqrt(a(0, 0));
      double total = 0;
      for (int k = -2; k <= 2; ++k) total += a(k, 0);
      return total;
    });
    throws_if_marked(1e15, "ghost width 1", [](At<double> a, At<double> m) {
      return a(static_cast<int64_t>(m(0, 0)), 0);
    });
    // This loop ends only at a cell that is 0, and there is none.
    throws_if_marked(1, "at(0, 2)", [](At<double> a, At<double> m) {
      int64_t k = 0;
      while (m(0, 0) > 0 && a(0, k) != 0) ++k;
      return static_cast<double>(k + 1);
    });
    throws_if_marked(1e15, "ghost width 1", [](At<double> a, At<double> m) {
      const auto shift = static_cast<int64_t>(m(0, 0));
      const double value = a(0, shift);
      if (shift < -1 || shift > 1) throw std::runtime_error(std::to_string(value));
      return value;
    });
    static thread_local int earlier_calls = 0;
    earlier_calls = 0;
    EXPECT_ERROR(
        stencil<double>(out, u, [](At<double> a) { return a(0, ++earlier_calls < 100 ? 0 : 5); }),
        "at(0, 5)");
    int calls = 0;
    EXPECT_ERROR(stencil<double>(out, u, [&](At<double> a) { return a(0, ++calls < 100 ? 0 : 5); }),
                 "at(0, 5)");
  });
}

// Holds a field of random shape and halo, and what `numpy.pad` makes of it.
struct RandomField {
  explicit RandomField(Random& random)
      : shape{random.between(3, 4), random.between(3, 6), random.between(3, 40)} {
    options.corners = random.chance(70);
    for (int dim = 0; dim < 3; ++dim) {
      options.width.emplace_back(random.between(0, 2), random.between(0, 2));
      const Edge edge = random.pick<Edge>({Periodic(), Reflect(), ReplicateEdge(), Constant(-1)});
      options.boundary.emplace_back(edge);
    }
  }

  double owned(const Index& index) const { return static_cast<double>(position_of(index, shape)); }

  // Returns nothing if the halo does not have the cell.
  std::optional<double> read(Index index, const std::array<int, 3>& offsets) const {
    if (!options.corners && std::ranges::count(offsets, 0) < 2) return std::nullopt;
    bool is_constant = false;
    for (int dim = 0; dim < 3; ++dim) {
      if (offsets[dim] < -options.width[dim].before || offsets[dim] > options.width[dim].after)
        return std::nullopt;
      const int64_t last = shape[dim] - 1;
      int64_t& i = index[dim] += offsets[dim];
      if (i >= 0 && i <= last) continue;
      const Edge::Kind kind = options.boundary[dim].before.kind;
      is_constant = is_constant || kind == Constant().kind;
      if (kind == Periodic().kind) i = (i + last + 1) % (last + 1);
      if (kind == Reflect().kind) i = i < 0 ? -i : 2 * last - i;
      i = std::clamp<int64_t>(i, 0, last);
    }
    return is_constant ? -1 : owned(index);
  }

  Shape shape;
  HaloOptions options;
};

TEST_CASE("random reads from random halos give NumPy's value or an error", "[ranks]") {
  on_ranks({1, 2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    std::array<int, 2> outcomes = {};
    for (uint64_t seed = 0; seed < 240; ++seed) {
      Random random(seed);
      const RandomField field(random);
      const ShardSpec spec(mesh, field.shape, {Shard(random.between(0, 2))}, Cuts::balanced());
      const ShardTensor u =
          with_halo(from_function<double>(
                        spec, [&](const Shape& i) { return field.owned({i[0], i[1], i[2]}); }),
                    field.options);
      const ShardTensor out = empty_like(u);
      std::array<int, 3> to = {};
      for (int& offset : to) offset = random.chance(50) ? 0 : random.between(-2, 2);
      if (random.chance(5)) to[random.between(0, 2)] = random.pick<int>({-1000000000, 1 << 30});
      // Some cells, or none, take the other branch.
      const double threshold = random.between(0, static_cast<int>(field.shape.numel()));

      // `offsets_for` gives the offsets that `fn` reads at, from the cell's own value.
      const auto check = [&](auto fn,
                             const std::function<std::array<int, 3>(double)>& offsets_for) {
        Values expected;
        bool strays = false;
        for_each_index({{0, 0, 0}, field.shape}, [&](const Index& index) {
          const std::optional<double> value = field.read(index, offsets_for(field.owned(index)));
          strays = strays || !value;
          expected.push_back(value.value_or(0));
        });
        set_context("seed " + std::to_string(seed));
        const std::optional<Error> error =
            error_of([&] { world.agree([&] { stencil<double>(out, u, fn); }); });
        EXPECT_EQ(error.has_value(), strays);
        if (error)
          EXPECT(std::string_view(error->what()).find("stencil: at(") != std::string::npos);
        if (!error) EXPECT_EQ(values_in(out), expected);
        ++outcomes[strays ? 1 : 0];
      };
      using Offsets = std::array<int, 3>;
      if (seed % 4 == 0) {
        check([=](At<double> at) { return at(to[0], to[1], to[2]); }, [=](double) { return to; });
      } else if (seed % 4 == 1) {
        check(
            [=](At<double> at) {
              return at(0, 0, 0) < threshold ? at(0, 0, 0) : at(to[0], to[1], to[2]);
            },
            [=](double own) { return own < threshold ? Offsets{} : to; });
      } else if (seed % 4 == 2) {
        check([=](At<double> at) { return at(0, 0, 0) < threshold ? at(0, 0, 1) : at(-1, 1, 0); },
              [=](double own) { return own < threshold ? Offsets{0, 0, 1} : Offsets{-1, 1, 0}; });
      } else {
        const auto shift = [=](double own) {
          return own < threshold ? 0 : static_cast<int>(own) % 2;
        };
        check([=](At<double> at) { return at(0, 0, -shift(at(0, 0, 0))); },
              [=](double own) { return Offsets{0, 0, -shift(own)}; });
      }
    }
    EXPECT(outcomes[0] > 60 && outcomes[1] > 60);
  });
}

inline double box_sum(At<double> at) {
  double total = 0;
  for (int y = -1; y <= 1; ++y) {
    for (int x = -1; x <= 1; ++x) total += at(y, x);
  }
  return total;
}

#if defined(__GNUC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
// Returns whether the probe proves that `fn` reads nothing beyond a halo of width 1.
template <typename Fn>
bool is_proved_within_one_cell(Fn fn) {
  std::array<double, 9> cells = {};
  internal::Reach reach = {{}, {}, {}, 2, 0, true};
  reach.strides[kMaxDims - 2] = 3;
  reach.strides[kMaxDims - 1] = 1;
  const internal::Rows::Operand centre = {&cells[4], 1, 3, 0, 0};
  const std::array operands = {centre, centre};
  internal::ProbedOffsets probed;
  internal::LoopRequest request = {.reaches = &reach, .probed = &probed};
  using Out = internal::NumberBinding<double, internal::Role::kWrite>;
  using In = internal::AtBinding<double, 0>;
  internal::RowLoops<Fn, internal::Bound<Out, 0, 0, Resolution::kSame>,
                     internal::Bound<In, 1, 0, Resolution::kSame>>::run({1, 1, 1, true, true,
                                                                         operands.data(), nullptr},
                                                                        fn, request);
  return std::ranges::max(probed.possible.before) <= 1 &&
         std::ranges::max(probed.possible.after) <= 1;
}

TEST_CASE("helpers, small loops and branches do not keep a stencil from the unchecked loops") {
  CHECK(is_proved_within_one_cell([](At<double> at) { return box_sum(at); }));
  CHECK(is_proved_within_one_cell([](At<double> at) { return std::exp(box_sum(at)); }));
  CHECK(is_proved_within_one_cell([](At<double> at) { return at(0, 0) > 0 ? 0 : box_sum(at); }));
  CHECK(is_proved_within_one_cell([](At<double> at) { return at(0, at(0, 0) > 0 ? -1 : 1); }));
  CHECK_FALSE(is_proved_within_one_cell([](At<double> at) { return at(0, 0) > 0 ? at(0, 2) : 0; }));
}
#endif

TEST_CASE("a stencil with a helper and loops gives a plain loop's bits on short and long rows") {
  for (const int64_t length : {1, 7, 63, 64, 65, 300}) {
    const auto value = [](int64_t y, int64_t x) {
      return std::sin(static_cast<double>(7 * y + x));
    };
    const ShardSpec spec(DeviceMesh(World::alone(), {1}), {3, length}, {Shard(0)});
    const ShardTensor u =
        with_halo(from_function<double>(spec, [&](const Shape& i) { return value(i[0], i[1]); }),
                  {.width = {1, 1}});
    const ShardTensor out = empty_like(u);
    stencil<double>(out, u, [](At<double> at) { return at(0, 0) + 0.3 * box_sum(at); });
    Values expected;
    for_each_index({{0, 0}, spec.shape()}, [&](const Index& i) {
      double total = 0;
      for_each_index({{i[0] - 1, i[1] - 1}, {3, 3}}, [&](const Index& j) {
        total += j[0] >= 0 && j[0] < 3 && j[1] >= 0 && j[1] < length ? value(j[0], j[1]) : 0;
      });
      expected.push_back(value(i[0], i[1]) + 0.3 * total);
    });
    EXPECT_EQ(values_in(out), expected);
  }
}

TEST_CASE("map does not fuse the multiplications and additions of complex products") {
  using Complex = std::complex<double>;
  const auto value = [](int64_t i) { return std::polar(1.1, static_cast<double>(i)); };
  const ShardTensor x =
      from_function<Complex>(ShardSpec(DeviceMesh(World::alone(), {1}), {101}, {Shard(0)}),
                             [&](const Shape& i) { return value(i[0]); });
  const ShardTensor out = empty_like(x);
  map<Complex>(out, x, flip(x), [](Complex a, Complex b) { return a * b; });
  std::vector<Complex> expected(101);
  for (int i = 0; i <= 100; ++i) expected[i] = value(i) * value(100 - i);
  EXPECT_EQ(out.local().to_vector<Complex>(), expected);
}

}  // namespace
}  // namespace shardtensor::test
