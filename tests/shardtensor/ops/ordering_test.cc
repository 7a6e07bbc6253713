// The table of operators has small cases and all derivatives. These tests add long lines, special
// values, traffic, sampling and errors.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// Draws numbers of one of several kinds, which take different ways through the kernels.
Values numbers_to_sort(Random& random, int64_t count, bool has_specials) {
  const Values specials = {0.0, -0.0, NAN, -NAN, HUGE_VAL, -HUGE_VAL};
  const int spread = random.pick<int>({0, 2, 100, 1 << 30});
  Values numbers(count);
  for (double& number : numbers) number = random.between(-spread / 2, spread / 2);
  if (random.chance(30)) std::ranges::sort(numbers);
  if (random.chance(30)) std::ranges::reverse(numbers);
  for (double& number : numbers) {
    if (has_specials && random.chance(10)) number = random.pick(specials);
  }
  return numbers;
}

// Returns the first `kept` indices of the stable order of each row of a matrix.
Index stable_order_of_rows(const Values& matrix, int64_t length, int64_t kept, bool is_descending,
                           bool has_nan_first) {
  Index all;
  for (const double* row = matrix.data(); row != matrix.data() + matrix.size(); row += length) {
    Index order(length);
    std::iota(order.data(), order.data() + length, 0);
    std::stable_sort(order.data(), order.data() + length, [&](int64_t i, int64_t j) {
      if (std::isnan(row[i]) != std::isnan(row[j])) return std::isnan(row[i]) == has_nan_first;
      return is_descending ? row[i] > row[j] : row[i] < row[j];
    });
    all.insert(all.end(), order.begin(), order.begin() + kept);
  }
  return all;
}

Index indices_held_by(const ShardTensor& x) { return x.full_tensor().to_vector<int64_t>(); }

// Checks, bit for bit, that each row of `got` has the elements of the row of `x` at `indices`.
void expect_elements_at(const ShardTensor& got, const ShardTensor& x, const Index& indices) {
  const Tensor source = x.full_tensor().to(Device::cpu());
  const Tensor result = got.full_tensor().to(Device::cpu());
  EXPECT_EQ(result.dtype(), source.dtype());
  EXPECT_EQ(result.numel(), std::ssize(indices));
  const int64_t size = item_size(x.dtype());
  int64_t wrong = 0;
  for (int64_t place = 0; place < result.numel(); ++place) {
    const int64_t index = place / got.shape()[1] * x.shape()[1] + indices[place];
    if (std::memcmp(static_cast<const char*>(result.raw_data()) + place * size,
                    static_cast<const char*>(source.raw_data()) + index * size, size) != 0)
      ++wrong;
  }
  EXPECT_EQ(wrong, 0);
}

void check_ordering_of(const ShardTensor& x, int64_t k, bool is_descending) {
  set_context(to_string(x) + ", k " + std::to_string(k) + (is_descending ? ", descending" : ""));
  const Values numbers = values_in(x);
  const int64_t length = x.shape()[1];
  const Index order = stable_order_of_rows(numbers, length, length, is_descending, false);
  const ShardTensor sorted = sort(x, 1, {.descending = is_descending});
  expect_elements_at(sorted, x, order);
  EXPECT_EQ(sorted.placements(), x.placements());
  EXPECT_EQ(sorted.local_box().shape[1],
            ShardSpec(x.mesh(), x.shape(), x.placements()).local_box().shape[1]);
  EXPECT_EQ(indices_held_by(argsort(x, 1, {.descending = is_descending})), order);
  const TopkResult top = topk(x, k, 1, {.largest = is_descending});
  const Index best = stable_order_of_rows(numbers, length, k, is_descending, is_descending);
  EXPECT_EQ(indices_held_by(top.indices), best);
  expect_elements_at(top.values, x, best);
}

TEST_CASE("sort, argsort and topk are stable and balanced, and keep all bits", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    Arrangement side = {{world.size()}, std::vector<int>(world.size()), {}, {}, {}};
    if (world.size() == 4) side.grid = {2, 2};
    std::iota(side.ranks.rbegin(), side.ranks.rend(), 0);
    const DeviceMesh mesh = side.mesh(world, backend());
    Random random(world.size());
    for (const DType dtype : all_dtypes()) {
      if (internal::is_complex(dtype)) continue;
      for (int trial = 0; trial < (internal::is_inexact(dtype) ? 4 : 2); ++trial) {
        const Shape shape = random.pick<Shape>(
            {{1, 1}, {2, 9}, {1, 40}, {2, 300}, {5, 300}, {50, 3}, {27, 21}, {9, 256}});
        side.place_at_random(random, shape, /*allows_partial=*/false);
        const bool has_specials = internal::is_inexact(dtype) && random.chance(70);
        const ShardTensor x =
            sharded(numbers_to_sort(random, shape.numel(), has_specials), side.spec(mesh), dtype);
        const int most = static_cast<int>(random.chance(50) ? shape[1] : shape[1] / 16);
        check_ordering_of(x, random.between(0, most), random.chance(50));
      }
    }
  });
}

TEST_CASE("long lines are merged across ranks and threads", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    // A single rank on the CPU shares a line among its threads only if that is very long.
    const bool has_threads = world.size() == 1 && mesh.device().is_cpu();
    const ShardSpec spec(mesh, has_threads ? Shape{1, 140001} : Shape{1, 13001}, {Shard(1)});
    Random random(5);
    Values numbers(spec.shape().numel());
    for (double& number : numbers) number = random.between(-2000, 2000) * 0.5;
    for (const double special : {-0.0, std::nan("7"), -std::nan("")})
      numbers[random.between(0, 13000)] = special;
    check_ordering_of(sharded(numbers, spec), 40, /*is_descending=*/true);
    if (!has_threads) check_ordering_of(sharded(numbers, spec, DType::kFloat64), 9000, false);
  });
}

TEST_CASE("integers of 64 bits are ordered exactly", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {2}, on_backend()), {5}, {Shard(0)});
    const Index numbers = {INT64_MAX, INT64_MIN, INT64_MAX - 1, -1, INT64_MAX};
    const ShardTensor x =
        from_function<int64_t>(spec, [&](const Shape& i) { return numbers[i[0]]; });
    EXPECT_EQ(indices_held_by(argsort(x)), Index{1, 3, 2, 0, 4});
    EXPECT_EQ(indices_held_by(argsort(astype(x, DType::kUInt64))), Index{2, 0, 4, 1, 3});
    EXPECT_EQ(indices_held_by(searchsorted(sort(x), x)), Index{3, 0, 2, 1, 3});
    EXPECT_EQ(indices_held_by(unique(x, {.counts = true}).counts), Index{1, 1, 1, 2});
  });
}

TEST_CASE("ordering sends only what its result needs", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const ShardSpec spec(mesh, {4000}, {Shard(0)});
    const ShardTensor x = normal(spec, {.dtype = DType::kFloat32, .generator = Generator(1)});
    ShardTensor sorted;
    EXPECT(received_in(world, [&] { sorted = sort(x); }) <= 4 * 1000);
    EXPECT_EQ(received_in(world, [&] { sort(sorted); }), 0);
    EXPECT_EQ(received_in(world, [&] { sort(zeros(spec)); }), 0);
    EXPECT(received_in(world, [&] { topk(x, 5); }) <= 3 * 5 * (4 + 8));
    EXPECT_EQ(topk(x, 1).indices.item<int64_t>(), argmax(x).item<int64_t>());
    EXPECT(received_in(world, [&] { searchsorted(sorted, sorted); }) <= 3 * 4);
    const ShardTensor digits = arange(spec) % 10;
    EXPECT(received_in(world, [&] { bincount(digits); }) <= 3 * 10 * 8);
    EXPECT_EQ(unique(digits).values.spec(), ShardSpec(mesh, {10}, {Shard(0)}));

    const ShardTensor many = bincount(arange(spec) * 2, {.minlength = 8000});
    EXPECT_EQ(many.local_box().shape, Shape{2000});
    EXPECT(all(many == 1 - arange(many.spec()) % 2).item<bool>());

    const no_communication guard;
    sort(zeros(ShardSpec(mesh, {8, 5}, {Shard(0)})));
    EXPECT_ERROR(sort(x), "sort", "no_communication");
    EXPECT_ERROR(searchsorted(sorted, 0.5), "searchsorted", "no_communication");
  });
}

TEST_CASE("searchsorted copes with values that nearly all fall in one rank's piece", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor sorted = arange(ShardSpec(mesh, {200000}, {Shard(0)}));
    const ShardTensor values = arange(sorted.spec()) % 70000;
    EXPECT(all(searchsorted(sorted, values) == values).item<bool>());
  });
}

TEST_CASE("one element of a sharded topk can be read with item", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor positions = topk(arange(ShardSpec(mesh, {60}, {Shard(0)})), 50).indices;
    const ShardTensor third = full(ShardSpec(mesh, {1}, {Replicate()}), 2, DType::kInt64);
    EXPECT_EQ(take_along_axis(positions, third, 0).item<int64_t>(), 57);
  });
}

TEST_CASE("ordering has the same results and gradients under compile", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    auto step = compile([](const ShardTensor& v) {
      return std::tuple{sort(v * 2) * arange(v.spec()), topk(v + 1, 2).values, unique(v - 1).values,
                        nonzero(v - 3)[0]};
    });
    const ShardTensor x = along(mesh, {3, 1, 3, 2, 5}).set_requires_grad();
    const auto [weighted, top, distinct, found] = step(x);
    EXPECT_EQ(values_in(weighted), Values{0, 4, 12, 18, 40});
    EXPECT_EQ(values_in(top), Values{6, 4});
    EXPECT_EQ(values_in(distinct), Values{0, 1, 2, 4});
    EXPECT_EQ(values_in(found), Values{1, 3, 4});
    (sum(weighted) + 10 * sum(top) + 100 * sum(distinct)).backward();
    EXPECT_EQ(values_in(x.grad()), Values{114, 100, 6, 102, 118});
  });
}

TEST_CASE("multinomial draws the same on any layout", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    Random random(3);
    Arrangement side = {{2, 2}, {2, 0, 3, 1}, {}, {}, {}};
    const DeviceMesh mesh = side.mesh(world, backend());
    const Shape shape = {3, 20};
    Values weights(shape.numel());
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = i % 4 != 0 ? random.between(1, 9) : 0;
    for (const auto& [count, replacement] : {std::pair{1, false}, {15, false}, {50, true}}) {
      const auto draw = [&, n = count, replaces = replacement](const ShardSpec& spec) {
        return indices_held_by(multinomial(sharded(weights, spec) / 7, n,
                                           {.replacement = replaces, .generator = Generator(9)}));
      };
      const Index drawn = draw(ShardSpec(mesh, shape, {Replicate(), Replicate()}));
      EXPECT_EQ(std::ssize(drawn), 3 * count);
      EXPECT(std::ranges::all_of(drawn, [](int64_t index) { return index % 4 != 0; }));
      if (!replacement) EXPECT_EQ(std::count(drawn.begin(), drawn.begin() + count, drawn[0]), 1);
      for (int trial = 0; trial < 5; ++trial) {
        side.place_at_random(random, shape, /*allows_partial=*/false);
        EXPECT_EQ(draw(side.spec(mesh)), drawn);
      }
    }
  });
}

TEST_CASE("multinomial follows the probabilities", "[ranks]") {
  on_ranks({2}, [](World& world) {
    constexpr int kDraws = 4000;
    const DeviceMesh mesh(world, {2}, on_backend());
    const Values chances = {0.1, 0, 0.6, 0.3};
    const auto expect_frequencies = [](const ShardTensor& drawn, const Values& expected) {
      const Index indices = indices_held_by(drawn);
      for (int64_t index = 0; index < 4; ++index) {
        const double mean = kDraws * expected[index];
        const auto count = static_cast<double>(std::ranges::count(indices, index));
        EXPECT(std::abs(count - mean) <= 4 * std::sqrt(mean * (1 - expected[index])));
      }
    };
    const Generator generator(2);
    // The sum of these would overflow.
    const ShardTensor huge = along(mesh, chances, DType::kFloat64) * 1e308 * 2.5;
    expect_frequencies(multinomial(huge, kDraws, {.replacement = true, .generator = generator}),
                       chances);
    const ShardTensor pairs =
        multinomial(broadcast_to(huge, {kDraws, 4}), 2, {.generator = generator});
    expect_frequencies(select(pairs, 1, 0), chances);
    Values second(4);
    for (int first = 0; first < 4; ++first) {
      for (int next = 0; next < 4; ++next)
        second[next] += next != first ? chances[first] * chances[next] / (1 - chances[first]) : 0;
    }
    expect_frequencies(select(pairs, 1, 1), second);
  });
}

TEST_CASE("ordering refuses bad input on every rank", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = along(mesh, {2, 0, 1});
    EXPECT_ERROR(sort(x, 1), "sort", "dimension");
    EXPECT_ERROR(argsort(astype(x, DType::kComplex64)), "argsort", "no order");
    EXPECT_ERROR(topk(x, 4), "topk", "k is 4");
    EXPECT_ERROR(topk(x, -1), "topk", "k is -1");
    EXPECT_ERROR(searchsorted(unsqueeze(x, 0), x), "searchsorted", "[1]");
    EXPECT_ERROR(nonzero(sum(x)), "nonzero", "no dimension");
    EXPECT_ERROR(bincount(x), "bincount", "integers");
    EXPECT_ERROR(multinomial(x, 4), "multinomial", "too few");
    EXPECT_ERROR(multinomial(x, 3), "multinomial", "only 2 positive");
    EXPECT_ERROR(multinomial(x * 0, 1), "multinomial", "are 0");
    for (const double bad : {-1.0, HUGE_VAL, std::nan("")})
      EXPECT_ERROR(multinomial(along(mesh, {1, 1, bad}), 1), "multinomial", "softmax");
    EXPECT_EQ(values_in(sort(x)), Values{0, 1, 2});

    // A rank outside the mesh learns these errors too, as it would have learnt the shape.
    const DeviceMesh part = Arrangement{{2}, {2, 0}, {}, {}, {}}.mesh(world, backend());
    const ShardTensor negative = along(part, {1, 1, -4}, DType::kInt64);
    EXPECT_ERROR(bincount(negative), "bincount", "-4 is negative");
    EXPECT_ERROR(bincount(astype(negative, DType::kUInt64)), "18446744073709551612", "minlength");
    EXPECT_ERROR(bincount(abs(negative) * 250000000000), "1000000000000", "unique");
    EXPECT_ERROR(bincount(abs(negative), {.minlength = -1}), "minlength is -1");
    EXPECT_ERROR(bincount(abs(negative), {.weights = along(part, {1})}), "weights", "[3]");
    EXPECT_EQ(bincount(abs(negative)).shape(), Shape{5});
  });
}

}  // namespace
}  // namespace shardtensor::test
