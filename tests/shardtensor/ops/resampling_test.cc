#include <algorithm>
#include <cmath>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

enum class Pool : uint8_t { kMax, kWithPadding, kWithoutPadding };

// This reference pools whole windows, where the library goes one dimension at a time.
Array plain_pool(const Array& x, const Shape& kernel, const MaxPoolOptions& options, Pool pool) {
  const int first = x.shape.size() - kernel.size();
  Shape shape = x.shape;
  for (int d = 0; d < kernel.size(); ++d) {
    const auto [before, after] = options.padding[d];
    const double steps = static_cast<double>(x.shape[first + d] + before + after -
                                             (kernel[d] - 1) * options.dilation[d] - 1) /
                         static_cast<double>(options.stride[d]);
    auto last = static_cast<int64_t>(options.ceil_mode ? std::ceil(steps) : std::floor(steps));
    if (options.ceil_mode && last * options.stride[d] >= x.shape[first + d] + before) --last;
    shape[first + d] = last + 1;
  }
  Array y(shape);
  for_each_index(shape, [&](const Index& window) {
    Real result = pool == Pool::kMax ? -HUGE_VAL : 0;
    double count = 0;
    for_each_index(kernel, [&](const Index& tap) {
      Index cell = window;
      bool is_inside = true;
      for (int d = 0; d < kernel.size(); ++d) {
        int64_t& at = cell[first + d];
        at = at * options.stride[d] - options.padding[d].before + tap[d] * options.dilation[d];
        if (at >= x.shape[first + d] + options.padding[d].after) return;
        is_inside = is_inside && at >= 0 && at < x.shape[first + d];
      }
      count += is_inside || pool == Pool::kWithPadding ? 1 : 0;
      if (is_inside && pool != Pool::kMax) result += x[cell];
      if (is_inside && pool == Pool::kMax && x[cell].value > result.value) result = x[cell];
    });
    y[window] = pool == Pool::kMax ? result : result / count;
  });
  return y;
}

Trial pool_trial(const Shape& kernel, const MaxPoolOptions& options, Pool pool) {
  return {[=](const Tensors& in) {
            if (pool == Pool::kMax) return max_pool(in[0], kernel, options);
            return avg_pool(
                in[0], kernel,
                {options.stride, options.padding, options.ceil_mode, pool == Pool::kWithPadding});
          },
          [=](const Arrays& in) { return plain_pool(in[0], kernel, options, pool); },
          /*is_coarse=*/true};
}

// Returns the cells of one result along one dimension, with their weights.
std::vector<std::pair<int64_t, double>> plain_taps(int64_t result, int64_t cells, int64_t results,
                                                   double factor,
                                                   const InterpolateOptions& options) {
  const auto at = static_cast<double>(result);
  if (cells == results && options.mode == Interpolation::kLinear) return {{result, 1}};
  if (options.mode == Interpolation::kNearest)
    return {{static_cast<int64_t>(at / factor + 1e-9), 1}};
  double place = (at + 0.5) / factor - 0.5;
  if (options.align_corners)
    place = at * static_cast<double>(cells - 1) / std::max(static_cast<double>(results - 1), 1.0);
  const auto cell = static_cast<int64_t>(std::floor(place));
  const double t = place - std::floor(place);
  if (options.mode == Interpolation::kLinear) return {{cell, 1 - t}, {cell + 1, t}};
  const double s = 1 - t;
  return {{cell - 1, -0.75 * t * s * s},
          {cell, 1 - 2.25 * t * t + 1.25 * t * t * t},
          {cell + 1, 1 - 2.25 * s * s + 1.25 * s * s * s},
          {cell + 2, -0.75 * s * t * t}};
}

Array plain_interpolate(const Array& x, const InterpolateOptions& options) {
  const int dims = x.shape.size() - 2;
  Shape shape = x.shape;
  Values factors = options.scale_factor;
  for (int d = 0; d < dims; ++d) {
    const auto cells = static_cast<double>(x.shape[d + 2]);
    shape[d + 2] =
        options.size.empty() ? static_cast<int64_t>(cells * factors[d]) : options.size[d];
    if (!options.size.empty()) factors.push_back(static_cast<double>(options.size[d]) / cells);
  }
  Array y(shape);
  for_each_index(shape, [&](const Index& result) {
    std::vector<std::vector<std::pair<int64_t, double>>> taps;
    Shape counts;
    for (int d = 0; d < dims; ++d) {
      taps.push_back(plain_taps(result[d + 2], x.shape[d + 2], shape[d + 2], factors[d], options));
      counts.push_back(std::ssize(taps.back()));
    }
    for_each_index(counts, [&](const Index& tap) {
      Index cell = result;
      double weight = 1;
      for (int d = 0; d < dims; ++d) {
        cell[d + 2] = std::clamp<int64_t>(taps[d][tap[d]].first, 0, x.shape[d + 2] - 1);
        weight *= taps[d][tap[d]].second;
      }
      y[result] += weight * x[cell];
    });
  });
  return y;
}

Trial interpolate_trial(const InterpolateOptions& options) {
  return {[=](const Tensors& in) { return interpolate(in[0], options); },
          [=](const Arrays& in) { return plain_interpolate(in[0], options); }};
}

void try_random_pool(Sweep& sweep) {
  Random& random = sweep.random;
  const Pool pool =
      random.pick<Pool>({Pool::kMax, Pool::kMax, Pool::kWithPadding, Pool::kWithoutPadding});
  const int dims = random.between(1, 3);
  Shape shape = random.chance(80) ? Shape{random.between(1, 2), 2} : Shape{3};
  Shape kernel;
  MaxPoolOptions options = {.ceil_mode = random.chance(40)};
  while (kernel.size() < dims) {
    const int taps = random.between(1, 6 - dims);
    const int dilation = pool == Pool::kMax ? random.between(1, 2) : 1;
    const int span = (taps - 1) * dilation + 1;
    const int extent = random.between(1, 24 / dims);
    const Sides<int64_t> padding = {random.between(0, span / 2), random.between(0, span / 2)};
    if (span > extent + padding.before + padding.after) continue;
    shape.push_back(extent);
    kernel.push_back(taps);
    options.stride.push_back(random.between(1, 3));
    options.dilation.push_back(dilation);
    options.padding.push_back(padding);
  }
  sweep.expect_match(pool_trial(kernel, options, pool), {shape});
}

void try_random_interpolation(Sweep& sweep) {
  Random& random = sweep.random;
  InterpolateOptions options = {.mode = static_cast<Interpolation>(random.between(0, 2))};
  options.align_corners = options.mode != Interpolation::kNearest && random.chance(50);
  const int dims = options.mode == Interpolation::kBicubic ? 2 : random.between(1, 3);
  const bool has_size = random.chance(50);
  Shape shape = {random.between(1, 2), random.between(1, 2)};
  for (int d = 0; d < dims; ++d) {
    shape.push_back(random.between(has_size ? 1 : 3, 14 / dims));
    if (has_size) options.size.push_back(random.between(1, 24 / dims));
    if (!has_size)
      options.scale_factor.push_back(random.pick<double>({0.4, 0.5, 1, 1.1, 1.5, 2, 2.3}));
  }
  sweep.expect_match(interpolate_trial(options), {shape});
}

TEST_CASE("pooling, interpolation and their gradients match plain loops", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 3);
    sweep.repeat(30, [&] {
      try_random_pool(sweep);
      try_random_interpolation(sweep);
    });
  });
}

TEST_CASE("windows that are misaligned on the second mesh axis, and aligned corners",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const ShardSpec spec(mesh, {1, 2, 8, 38}, {Shard(2), Shard(3)}, {{}, {}, {4, 4}, {19, 19}});
    Random random(4);
    for (const Pool pool : {Pool::kMax, Pool::kWithPadding})
      expect_match(pool_trial({2, 2}, {{2, 2}, {0, 0}, {1, 1}}, pool), {spec}, DType::kFloat32,
                   random);
    for (const Interpolation mode : {Interpolation::kLinear, Interpolation::kBicubic}) {
      for (const bool aligns : {false, true})
        expect_match(interpolate_trial({{}, {2, 2}, mode, aligns}), {spec}, DType::kFloat64,
                     random);
    }
    // Only the column that completes a window travels.
    EXPECT_EQ(received_in(world, [&] { max_pool(zeros(spec), {2, 2}); }),
              mesh.coordinate()[1] == 0 ? 2 * 4 * 8 : 0);
    // A global average moves only sums.
    EXPECT(received_in(world, [&] { avg_pool(zeros(spec), {8, 38}); }) <= 3 * 2 * 8);
  });
}

TEST_CASE("resampling many lines at once matches plain loops") {
  const ShardSpec spec(DeviceMesh(World::alone(), {1}), {1, 2, 45, 70}, {Replicate()});
  Random random(5);
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    expect_match(pool_trial({3, 2}, {{1, 1}, {1, 1}, {1, 1}}, Pool::kMax), {spec}, dtype, random);
    expect_match(interpolate_trial({{61, 50}, {}, Interpolation::kLinear}), {spec}, dtype, random);
  }
}

TEST_CASE("a long moving average takes little memory") {
  const ShardSpec spec(DeviceMesh(World::alone(), {1}), {1, 40000}, {Replicate()});
  const ShardTensor x = shardtensor::arange(spec);
  const int64_t before = memory_stats().bytes_in_use;
  reset_peak_memory();
  const ShardTensor y = avg_pool(x, {201}, {.stride = {1}});
  CHECK(memory_stats().peak_bytes_in_use - before < 16 << 20);
  CHECK(max(abs(y - slice(x, 1, 100, -100))).item<double>() < 1e-9);
}

TEST_CASE("the maximum of a pair is its first of equals, or its last NaN", "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const Values pairs = {1, 2, 2, 1, 3, 3, NAN, 4, 4, NAN, NAN, NAN, -HUGE_VAL, -HUGE_VAL};
    const Values shares = {0, 1, 1, 0, 1, 0, 1, 0, 0, 1, 0, 1, 1, 0};
    Values cells;
    Values expected;
    for (int copy = 0; copy < 12; ++copy) {
      cells.insert(cells.end(), pairs.begin(), pairs.end());
      expected.insert(expected.end(), shares.begin(), shares.end());
    }
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {1, 2, 84}, {Shard(2)});
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const ShardTensor x = astype(sharded(cells, spec), dtype).set_requires_grad();
      const ShardTensor y = max_pool(x, {2});
      const Values maxima = values_in(where(isnan(y), 9, y));
      EXPECT_EQ(Values(maxima.end() - 7, maxima.end()), {2, 2, 3, 9, 9, 9, -HUGE_VAL});
      y.backward(full_like(y, 1));
      EXPECT_EQ(values_in(x.grad()), expected);
    }
  });
}

TEST_CASE("pooling and interpolation of special values", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardSpec spec(mesh, {1, 1, 4}, {Shard(2)});
    const ShardTensor x = sharded({-HUGE_VAL, NAN, 1, 2}, spec).set_requires_grad();
    const ShardTensor y = max_pool(x, {2}, {.padding = {1}});
    const Values maxima = values_in(y);
    EXPECT(maxima[0] == -HUGE_VAL && std::isnan(maxima[1]) && maxima[2] == 2);
    y.backward(full_like(y, 1));
    EXPECT_EQ(values_in(x.grad()), {1, 1, 0, 1});

    const int64_t large = int64_t{1} << 60;
    const ShardTensor labels = shardtensor::arange(spec, {.start = large});
    EXPECT_EQ(values_in(max_pool(labels, {2}) - large), {1, 3});
    EXPECT_EQ(values_in(interpolate(labels, {.size = {6}}) - large), {0, 0, 1, 2, 2, 3});
    EXPECT_EQ(values_in(avg_pool(labels - large, {2})), {0.5, 2.5});
    // The expected values are PyTorch's.
    const ShardTensor ramp = sharded({1, 2, 3, 4}, ShardSpec(mesh, {1, 1, 2, 2}, {Shard(3)}));
    EXPECT_EQ(
        values_in(slice(interpolate(ramp, {.scale_factor = {2}, .mode = Interpolation::kBicubic}),
                        2, 0, 1)),
        {0.68359375, 1.015625, 1.5625, 1.89453125});

    const ShardTensor same = interpolate(ramp, {.scale_factor = {1}});
    same += 1;
    EXPECT_EQ(values_in(ramp), {1, 2, 3, 4});
  });
}

TEST_CASE("pooling and interpolation that make no sense fail on all ranks", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor x =
        full(ShardSpec(DeviceMesh(world, {3}, on_backend()), {1, 2, 4, 5}, {Shard(2)}), 1.0);
    EXPECT_ERROR(max_pool(x, {5, 5}), "max_pool:", "kernel of 5", "dimension 2 has 4");
    EXPECT_ERROR(max_pool(x, {2}), "kernel [2]");
    EXPECT_ERROR(max_pool(x, {0, 2}), "kernel [0, 2]");
    EXPECT_ERROR(avg_pool(x, {3, 3}, {.padding = {2}}), "avg_pool:", "padding 2", "window of 3");
    EXPECT_ERROR(avg_pool(complex(x, x), {2, 2}), "complex128");
    EXPECT_ERROR(interpolate(x, {}), "interpolate:", "either");
    EXPECT_ERROR(interpolate(x, {.size = {2}, .scale_factor = {2}}), "either");
    EXPECT_ERROR(interpolate(x, {.size = {2, 2, 2}}), "3 entries");
    EXPECT_ERROR(interpolate(x, {.scale_factor = {0.1}}), "from 4 cells to 0");
    EXPECT_ERROR(interpolate(x, {.scale_factor = {NAN}}), "nan");
    EXPECT_ERROR(interpolate(x, {.size = {3}, .align_corners = true}), "align_corners");
    EXPECT_ERROR(interpolate(squeeze(x, 0), {.size = {3}, .mode = Interpolation::kBicubic}),
                 "not 1");
    EXPECT_EQ(sum(avg_pool(x, {2, 2})).item<double>(), 8);
  });
}

}  // namespace
}  // namespace shardtensor::test
