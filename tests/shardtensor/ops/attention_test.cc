#include <algorithm>
#include <cmath>

#include "tests/support/gpus.h"
#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

const Real& broadcast_at(const Array& array, const Index& index) {
  Index own(index.end() - array.shape.size(), index.end());
  for (int dim = 0; dim < array.shape.size(); ++dim) own[dim] %= array.shape[dim];
  return array[own];
}

Index with_last(Index index, int64_t last) {
  index.back() = last;
  return index;
}

// Sets the row of `y` at `query` from some keys, each with what is added to its score.
void attend_plainly(const Arrays& in, const Index& query,
                    const std::vector<std::pair<Index, Real>>& keys, std::optional<double> scale,
                    Array& y) {
  const int last = y.shape.size() - 1;
  std::vector<Real> weights;
  Real total = 0;
  for (const auto& [key, added] : keys) {
    Real score = 0;
    for (int64_t d = 0; d < in[0].shape[last]; ++d)
      score += broadcast_at(in[0], with_last(query, d)) * broadcast_at(in[1], with_last(key, d));
    total +=
        weights.emplace_back(exp(score * scale.value_or(1 / std::sqrt(in[0].shape[last])) + added));
  }
  for (int64_t d = 0; d < y.shape[last]; ++d) {
    for (size_t key = 0; key < keys.size(); ++key)
      y[with_last(query, d)] +=
          weights[key] / total * broadcast_at(in[2], with_last(keys[key].first, d));
  }
}

// A fourth input is a mask to add.
Array plain_attention(const Arrays& in, const AttentionOptions& options, const Array* seen) {
  const int count = in[0].shape.size() - 2;
  Shape shape = in[0].shape;
  for (int dim = 0; dim < count; ++dim) shape[dim] = std::max(shape[dim], in[1].shape[dim]);
  shape[count + 1] = in[2].shape[count + 1];
  Array y(shape);
  shape[count + 1] = 1;
  for_each_index(shape, [&](const Index& query) {
    std::vector<std::pair<Index, Real>> keys;
    Index key = query;
    if (count > 0) key[count - 1] /= shape[count - 1] / in[1].shape[count - 1];
    for (key[count] = 0; key[count] < in[1].shape[count]; ++key[count]) {
      const Index pair = with_last(query, key[count]);
      if ((options.is_causal && key[count] > query[count] + options.causal_offset) ||
          (seen != nullptr && broadcast_at(*seen, pair).value == 0))
        continue;
      keys.emplace_back(key, in.size() > 3 ? broadcast_at(in[3], pair) : 0);
    }
    attend_plainly(in, query, keys, options.scale, y);
  });
  return y;
}

void try_random_attention(Sweep& sweep) {
  Random& random = sweep.random;
  const int key_heads = random.between(1, 2);
  Shape query = {random.between(1, 2), key_heads * random.between(1, 3), random.between(1, 12),
                 random.between(1, 4)};
  Shape key = {random.chance(80) ? query[0] : 3 - query[0], key_heads, random.between(0, 19),
               query[3]};
  Shape scores = {std::max(query[0], key[0]), query[1], query[2], key[2]};
  const int dropped = random.pick<int>({0, 0, 0, 1, 2});
  for (Shape* shape : {&query, &key, &scores})
    *shape = Index(shape->begin() + dropped, shape->end());
  Shape value = key;
  value[value.size() - 1] = random.between(1, 4);
  if (value.size() > 2 && random.chance(25))
    (random.chance(50) ? value : query)[value.size() - 3] = 1;
  if (query.size() > 2)
    scores[query.size() - 3] = std::max(query[query.size() - 3], key[key.size() - 3]);
  Shape mask = Index(scores.begin() + random.between(0, scores.size() - 1), scores.end());
  for (int64_t& extent : mask) extent = random.chance(30) ? 1 : extent;

  AttentionOptions options = {.is_causal = random.chance(40)};
  if (options.is_causal && random.chance(60)) options.causal_offset = random.between(-3, 12);
  if (random.chance(30)) options.scale = 0.3;
  std::vector shapes = {query, key, value};
  Array seen(mask);
  const int kind = random.between(0, 2);
  if (kind == 1) shapes.push_back(mask);
  if (kind == 2) {
    for (Real& entry : seen.values) entry = random.chance(60) ? 1 : 0;
    options.mask = from_function<bool>(sweep.spec(mask), [&](const Shape& i) {
      return seen[Index(i.begin(), i.end())].value != 0;
    });
  }
  sweep.expect_match(
      {[&](const Tensors& in) {
         if (kind == 1) options.mask = in[3];
         return scaled_dot_product_attention(in[0], in[1], in[2], options);
       },
       [&](const Arrays& in) { return plain_attention(in, options, kind == 2 ? &seen : nullptr); }},
      shapes);
}

// Of the positions a multiple of `dilation` away, returns the `kernel` nearest. The earlier wins a
// tie.
Index window_of(int64_t position, int64_t extent, int64_t kernel, int64_t dilation) {
  Index peers;
  for (int64_t peer = position % dilation; peer < extent; peer += dilation) peers.push_back(peer);
  std::ranges::stable_sort(peers, {}, [&](int64_t peer) { return std::abs(peer - position); });
  peers.resize(kernel);
  return peers;
}

Trial neighborhood_trial(const Shape& kernel, const NeighborhoodOptions& options) {
  const auto plain = [=](const Arrays& in) {
    Array y(in[2].shape);
    for_each_index(Shape(with_last(Index(y.shape.begin(), y.shape.end()), 1)),
                   [&](const Index& query) {
                     std::vector<std::pair<Index, Real>> keys = {{query, 0}};
                     for (int d = 0; d < kernel.size(); ++d) {
                       const Index window =
                           window_of(query[d + 1], y.shape[d + 1], kernel[d], options.dilation[d]);
                       for (auto key : std::exchange(keys, {})) {
                         for (const int64_t position : window) {
                           key.first[d + 1] = position;
                           keys.push_back(key);
                         }
                       }
                     }
                     attend_plainly(in, query, keys, options.scale, y);
                   });
    return y;
  };
  return {[=](const Tensors& in) {
            return neighborhood_attention(in[0], in[1], in[2], kernel, options);
          },
          plain};
}

void try_random_neighborhood(Sweep& sweep) {
  Random& random = sweep.random;
  const int dims = random.between(1, 3);
  Shape shape = {random.between(1, 4 - dims)};
  Shape kernel;
  NeighborhoodOptions options;
  if (random.chance(30)) options.scale = 0.3;
  for (int d = 0; d < dims; ++d) {
    kernel.push_back(random.between(1, 6 - dims));
    options.dilation.push_back(random.between(1, 4 - dims + d / 2));
    shape.push_back(kernel[d] * options.dilation[d] + random.between(0, 8 / dims));
  }
  shape.push_back(random.between(1, 2));
  Shape value = shape;
  shape.push_back(dims == 1 ? random.between(1, 11) : 2);
  value.push_back(random.between(1, 3));
  sweep.expect_match(neighborhood_trial(kernel, options), {shape, shape, value});
}

TEST_CASE("attention and its gradients match plain loops", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 9);
    sweep.repeat(40, [&] {
      sweep.random.chance(70) ? try_random_attention(sweep) : try_random_neighborhood(sweep);
    });
  });
}

TEST_CASE("attention over tokens that are cut alike matches plain loops, whatever moves",
          "[ranks][devices]") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Random random(world.size());
    const int64_t keys = 3 * world.size() - 1;
    // Many queries make a balanced ring, and few go to the keys.
    for (const int64_t queries : {keys, keys - 1, int64_t{2}}) {
      for (const int64_t mask_rows : {int64_t{1}, queries}) {
        AttentionOptions options = {.is_causal = true, .causal_offset = keys - queries};
        const Trial trial = {
            [&](const Tensors& in) {
              options.mask = in[3];
              return scaled_dot_product_attention(in[0], in[1], in[2], options);
            },
            [&](const Arrays& in) { return plain_attention(in, options, nullptr); }};
        const auto by_tokens = [&](const Shape& shape) {
          return ShardSpec(mesh, shape, {Shard(1)});
        };
        expect_match(trial,
                     {by_tokens({4, queries, 3}), by_tokens({2, keys, 3}), by_tokens({2, keys, 2}),
                      ShardSpec(mesh, {4, mask_rows, keys}, {Replicate()})},
                     DType::kFloat64, random);
      }
    }
  });
}

TEST_CASE("a ring of many blocks gives the softmax of the whole scores",
          "[ranks][devices][large]") {
  if (fakes() != nullptr) return skip("the fakes' products are slow");
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto drawn = [&](int64_t heads, std::vector<int64_t> cuts, int64_t width) {
      if (world.size() == 1) cuts = {cuts[0] + cuts[1] + cuts[2]};
      const Shape shape = {heads, std::reduce(cuts.begin(), cuts.end()), width};
      return normal(ShardSpec(mesh, shape, {Shard(1)}, {{}, cuts, {}})).set_requires_grad();
    };
    for (const bool is_causal : {false, true}) {
      // The causal ring is balanced, so it moves blocks of queries too.
      const auto cuts =
          is_causal ? std::vector<int64_t>{210, 190, 500} : std::vector<int64_t>{530, 70, 200};
      const auto key_cuts = is_causal ? cuts : std::vector<int64_t>{100, 650, 0};
      const ShardTensor q = drawn(2, cuts, 16);
      const ShardTensor k = drawn(1, key_cuts, 16);
      const ShardTensor v = drawn(1, key_cuts, 120);
      const ShardTensor y = scaled_dot_product_attention(q, k, v, {.is_causal = is_causal});
      const ShardTensor scores = matmul(q, transpose(k, 1, 2)) / 4;
      const ShardTensor hidden = triu(full_like(scores, -1e3), is_causal ? 1 : 1000);
      const ShardTensor error = y - matmul(softmax(scores + hidden, -1), v);
      EXPECT(max(abs(error)).item<double>() < 1e-12);
      error.backward(normal(y.spec()));
      for (const ShardTensor& input : {q, k, v})
        EXPECT(max(abs(input.grad())).item<double>() < 1e-12);
    }
  });
}

TEST_CASE("attention sends each key once to a rank that sees it, or only halos",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const ShardTensor x = normal(ShardSpec(mesh, {1, 2, 20, 3}, {Shard(2)}));
    const int64_t piece = 2 * 2 * 5 * 3 * 8;
    EXPECT_EQ(received_in(world, [&] { scaled_dot_product_attention(x, x, x); }), 3 * piece);
    // Rank 0 takes the queries of ranks 3 and 2, and rank 1 those of rank 3. Ranks that are two
    // apart share their work, so only 2 of the 5 keys go to the later one.
    const int64_t queries = piece / 2;
    const int64_t softmax = queries * 5 / 3;
    const int64_t from_far = piece * 2 / 5;
    const std::array balanced = {2 * queries, piece + queries, piece + from_far + softmax,
                                 piece + from_far + 2 * softmax};
    EXPECT_EQ(
        received_in(world, [&] { scaled_dot_product_attention(x, x, x, {.is_causal = true}); }),
        balanced[world.rank()]);
    const AttentionOptions masked = {.mask = full(ShardSpec(mesh, {20, 20}, {Shard(0)}), true),
                                     .is_causal = true};
    EXPECT_EQ(received_in(world, [&] { scaled_dot_product_attention(x, x, x, masked); }),
              world.rank() * piece);
    const ShardTensor line = transpose(x, 1, 2);
    EXPECT_EQ(received_in(world, [&] { neighborhood_attention(line, line, line, {3}); }),
              (world.rank() % 3 == 0 ? 1 : 2) * piece / 5);
    const ShardTensor context = x.redistribute({Replicate()});
    const no_communication guard;
    EXPECT_EQ(scaled_dot_product_attention(x, context, context).spec(), x.spec());
    EXPECT_ERROR(scaled_dot_product_attention(x, x, x), "no_communication", "round the ranks");
  });
}

TEST_CASE("a few queries go to the keys, and sharded heads send nothing", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto drawn = [&](int64_t heads, int64_t tokens, Placement placement) {
      return normal(ShardSpec(mesh, {1, heads, tokens, 64}, {placement}),
                    {.dtype = DType::kFloat32})
          .set_requires_grad();
    };
    const auto sent_in = [&](const std::function<void()>& fn) {
      const int64_t before = world.traffic().bytes_sent;
      fn();
      return world.traffic().bytes_sent - before;
    };
    const AttentionOptions options = {.is_causal = true, .causal_offset = 200};
    const ShardTensor cache = drawn(12, 256, Shard(2));
    for (const Placement placement : {Replicate(), Shard(1), Shard(2)}) {
      const ShardTensor q = drawn(12, 1, placement);
      set_context(to_string(q));
      ShardTensor y;
      // Each head has 64 sums, a total and a maximum.
      EXPECT(sent_in([&] { y = scaled_dot_product_attention(q, cache, cache, options); }) <=
             12 * 66 * 4);
      EXPECT_EQ(y.spec(), q.spec());
      EXPECT(sent_in([&] { y.backward(q.detach()); }) <= 12 * 66 * 4);
    }
    // With 1 or 3 key heads, a cut runs through a group of query heads.
    for (const int64_t key_heads : {12, 4, 3, 1}) {
      const ShardTensor q = drawn(12, 5, Shard(1));
      const ShardTensor k = drawn(key_heads, 256, key_heads % 2 == 0 ? Shard(1) : Replicate());
      const ShardTensor whole = k.redistribute({Replicate()});
      const ShardTensor expected =
          scaled_dot_product_attention(q.redistribute({Replicate()}), whole, whole, options);
      ShardTensor y;
      {
        const no_communication guard;
        EXPECT_EQ(sent_in([&] { y = scaled_dot_product_attention(q, k, k, options); }), 0);
      }
      EXPECT_EQ(y.spec(), q.spec());
      EXPECT(max(abs(y - expected)).item<double>() < 1e-6);
      EXPECT(max(abs(grad(sum(y - expected), {k})[0])).item<double>() < 1e-5);
    }
  });
}

TEST_CASE("no rank holds all the keys or scores, in backward either", "[ranks]") {
  if (!are_ranks_processes()) return skip("the pool counts for a whole process");
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto drawn = [&](int64_t count) {
      return uniform(ShardSpec(mesh, {count, 64}, {Shard(0)}), {.dtype = DType::kFloat32})
          .set_requires_grad();
    };
    const int64_t keys = 6 << 14;
    const ShardTensor q = drawn(192);
    const ShardTensor k = drawn(keys);
    const int64_t before = memory_stats().bytes_in_use;
    reset_peak_memory();
    sum(scaled_dot_product_attention(q, k, k)).backward();
    // The gradients of its own keys and values, and their sum, take half of this.
    EXPECT(memory_stats().peak_bytes_in_use - before < keys * 64 * 4 * 3 / 4);
  });
}

TEST_CASE("attention with huge scores and masks stays finite, and passes NaN on",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto column = [&](const Values& values) { return unsqueeze(along(mesh, values), 1); };
    const ShardTensor k = column({1, 2, 3, 4});
    const ShardTensor v = column({10, 20, 30, 40}).detach().set_requires_grad();
    const Values y = values_in(scaled_dot_product_attention(column({1e6, -1e6, NAN}), k, v));
    EXPECT(y[0] == 40 && y[1] == 10 && std::isnan(y[2]));
    const ShardTensor masked =
        scaled_dot_product_attention(column({1, 1}), k, v, {.mask = column({-1e30, -HUGE_VAL})});
    sum(masked).backward();
    EXPECT_EQ(values_in(masked), {25, 0});
    EXPECT_EQ(values_in(v.grad()), {0.25, 0.25, 0.25, 0.25});
  });
}

TEST_CASE("attention that makes no sense fails on all ranks", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const auto ones = [&](const Shape& shape) {
      return full(ShardSpec(mesh, shape, {Shard(-2)}), 1.0);
    };
    const ShardTensor x = ones({2, 4, 5, 3});
    const ShardTensor three = ones({2, 3, 5, 3});
    EXPECT_ERROR(scaled_dot_product_attention(x, three, three),
                 "scaled_dot_product_attention:", "4 query heads", "3 key heads");
    EXPECT_ERROR(scaled_dot_product_attention(x, ones({2, 4, 5, 2}), x), "width 3", "width 2");
    EXPECT_ERROR(scaled_dot_product_attention(x, x, ones({2, 4, 6, 3})), "5 keys and 6 values");
    EXPECT_ERROR(scaled_dot_product_attention(ones({3, 4, 5, 3}), x, x), "broadcast");
    EXPECT_ERROR(scaled_dot_product_attention(x, x, x, {.mask = ones({5, 4})}), "mask",
                 "[2, 4, 5, 5]");
    EXPECT_ERROR(scaled_dot_product_attention(x, x, x, {.causal_offset = 2}), "is 2", "is_causal");
    for (const int64_t offset : {INT64_MIN, INT64_MAX}) {
      const AttentionOptions options = {.is_causal = true, .causal_offset = offset};
      EXPECT_EQ(sum(scaled_dot_product_attention(x, x, x, options) > 0).item<int>(),
                offset > 0 ? 120 : 0);
    }
    EXPECT_ERROR(neighborhood_attention(x, x, x, {3}, {.dilation = {2}}),
                 "neighborhood_attention:", "needs 6 cells", "has 4");
    EXPECT_ERROR(neighborhood_attention(x, three, x, {3}), "query's shape");
    EXPECT_ERROR(neighborhood_attention(x, x, x, {3, 3}), "kernel [3, 3]");
    EXPECT_EQ(sum(neighborhood_attention(x, x, x, {2})).item<double>(), 120);
  });
}

}  // namespace
}  // namespace shardtensor::test
