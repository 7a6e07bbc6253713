// These cases run operators on one large sample, on one rank and on all. PyTorch's side is in
// pytorch.py.

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardtensor/shardtensor.h"
#include "tools/bench/cases.h"

namespace shardtensor::tools {
namespace {

constexpr int64_t kChannels = 32;
constexpr int64_t kHeads = 8;
constexpr int64_t kWidth = 64;
constexpr int64_t kNeighbors = 8;

// Returns a value from -0.5 to 0.5 that depends only on its arguments, so that any rank can check
// any result.
float noise(int64_t seed, int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) {
  auto bits = static_cast<uint64_t>(seed);
  for (const int64_t index : {a, b, c, d, seed})
    bits = ((bits ^ bits >> 29) + index) * 0x9e3779b97f4a7c15;
  return static_cast<float>(bits >> 40) / (1 << 24) - 0.5F;
}

ShardTensor noisy(const DeviceMesh& mesh, const Shape& shape, Placement placement, int64_t seed) {
  return from_function<float>(ShardSpec(mesh, shape, {placement}), [=](Shape i) {
    while (i.size() < 4) i.push_back(0);
    return noise(seed, i[0], i[1], i[2], i[3]);
  });
}

// Returns whether the first and last elements of this rank's shard, which lie at its cuts, are as
// expected.
bool has_corners(const ShardTensor& x, const std::function<double(const Shape&)>& expected) {
  const Box box = x.local_box();
  if (box.empty()) return true;
  return std::ranges::all_of(std::array{0, 1}, [&](int is_last) {
    Box corner = {box.shape, Shape::filled(x.ndim(), 1)};
    Shape index = box.offset;
    for (int dim = 0; dim < x.ndim(); ++dim)
      index[dim] += corner.offset[dim] = is_last * (box.shape[dim] - 1);
    const double value = expected(index);
    return std::abs(x.local().slice(corner).item<double>() - value) <
           1e-4 * std::max(std::abs(value), 1.0);
  });
}

struct ConvolutionRun {
  ConvolutionRun(const DeviceMesh& mesh, int64_t its_side)
      : side(its_side),
        x(noisy(mesh, {1, kChannels, side, side}, Shard(2), 1).set_requires_grad()),
        weight(noisy(mesh, {kChannels, kChannels, 3, 3}, Replicate(), 2).set_requires_grad()),
        bias(noisy(mesh, {kChannels}, Replicate(), 3).set_requires_grad()),
        gradient(noisy(mesh, x.shape(), Shard(2), 4)) {}

  void run() {
    y = {};
    for (const ShardTensor& leaf : {x, weight, bias}) leaf.clear_grad();
    y = conv(x, weight, bias, {.padding = {1}});
    y.backward(gradient);
  }

  double padded(int64_t seed, int64_t channel, int64_t row, int64_t column) const {
    return std::min(row, column) < 0 || std::max(row, column) >= side
               ? 0
               : noise(seed, 0, channel, row, column);
  }

  bool is_right() const {
    const auto over_taps = [](auto term) {
      double total = 0;
      for (int64_t tap = 0; tap < 9 * kChannels; ++tap)
        total += term(tap / 9, tap / 3 % 3, tap % 3);
      return total;
    };
    const auto output = [&](const Shape& i) {
      return noise(3, i[1]) + over_taps([&](int64_t c, int64_t a, int64_t b) {
               return noise(2, i[1], c, a, b) * padded(1, c, i[2] + a - 1, i[3] + b - 1);
             });
    };
    const auto of_input = [&](const Shape& i) {
      return over_taps([&](int64_t c, int64_t a, int64_t b) {
        return noise(2, c, i[1], a, b) * padded(4, c, i[2] - a + 1, i[3] - b + 1);
      });
    };
    const auto of_weight = [&](const Shape& i) {
      double total = 0;
      for (int64_t cell = 0; cell < side * side; ++cell) {
        total += padded(4, i[0], cell / side, cell % side) *
                 padded(1, i[1], cell / side + i[2] - 1, cell % side + i[3] - 1);
      }
      return total;
    };
    return has_corners(y, output) && has_corners(x.grad(), of_input) &&
           has_corners(weight.grad(), of_weight);
  }

  int64_t side;
  ShardTensor x;
  ShardTensor weight;
  ShardTensor bias;
  ShardTensor gradient;
  ShardTensor y;
};

struct AttentionRun {
  AttentionRun(const DeviceMesh& mesh, int64_t tokens) {
    for (int input = 0; input < 3; ++input)
      inputs[input] = noisy(mesh, {1, kHeads, tokens, kWidth}, Shard(2), input + 1);
  }

  void run() {
    y = {};
    y = scaled_dot_product_attention(inputs[0], inputs[1], inputs[2]);
  }

  bool is_right() const {
    return has_corners(y, [&](const Shape& i) {
      double total = 0;
      double sum = 0;
      for (int64_t key = 0; key < y.shape()[2]; ++key) {
        double score = 0;
        for (int64_t d = 0; d < kWidth; ++d)
          score += noise(1, 0, i[1], i[2], d) * noise(2, 0, i[1], key, d);
        const double weight = std::exp(score / std::sqrt(kWidth));
        total += weight;
        sum += weight * noise(3, 0, i[1], key, i[3]);
      }
      return sum / total;
    });
  }

  std::array<ShardTensor, 3> inputs;
  ShardTensor y;
};

// The points lie in no order, so every rank's bounding box matters to every query.
struct KnnRun {
  KnnRun(const DeviceMesh& mesh, int64_t count) : points(noisy(mesh, {count, 3}, Shard(0), 1)) {}

  void run() {
    found = {};
    found = knn(points, points, kNeighbors);
  }

  bool is_right() const {
    return has_corners(found.distances, [&](const Shape& i) {
      std::vector<double> distances(points.shape()[0]);
      for (int64_t point = 0; point < std::ssize(distances); ++point) {
        const auto gap = [&](int64_t dim) {
          return double{noise(1, point, dim)} - noise(1, i[0], dim);
        };
        distances[point] = std::hypot(gap(0), gap(1), gap(2));
      }
      std::ranges::nth_element(distances, distances.begin() + i[1]);
      return distances[i[1]];
    });
  }

  ShardTensor points;
  Neighbors found;
};

DeviceMesh first_rank_of(const BenchContext& context) {
  return DeviceMesh::from_ranks(context.gloo_mesh.world(), {1}, {0},
                                {.backend = context.gloo_mesh.backend()});
}

template <typename Run>
Variant variant(const char* name, const DeviceMesh& mesh, int64_t size) {
  const auto state = std::make_shared<Run>(mesh, size);
  return {name, [=] { state->run(); }, [=] { return state->is_right(); }};
}

// These cases get a third of the rounds, since each call takes about a second.
int rounds_of(const BenchContext& context) { return (context.rounds + 2) / 3; }

template <typename Run>
Times time_ranks(const BenchContext& context, int64_t size) {
  return run_benchmark({variant<Run>(kOneRank, first_rank_of(context), size),
                        variant<Run>(kOursGloo, context.gloo_mesh, size),
                        variant<Run>(kOursMpi, context.mpi_mesh, size)},
                       rounds_of(context), 1);
}

// Measures the most memory that any rank has in use, its inputs included.
template <typename Run>
double peak_bytes(const DeviceMesh& mesh, int64_t size) {
  const int64_t before = memory_stats().bytes_in_use;
  reset_peak_memory();
  Run(mesh, size).run();
  auto peak = static_cast<double>(memory_stats().peak_bytes_in_use - before);
  MPI_Allreduce(MPI_IN_PLACE, &peak, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return peak;
}

}  // namespace

Times time_convolution(const BenchContext& context, int64_t side) {
  return time_ranks<ConvolutionRun>(context, side);
}

Times time_attention(const BenchContext& context, int64_t tokens) {
  return time_ranks<AttentionRun>(context, tokens);
}

Times time_knn(const BenchContext& context, int64_t count) {
  const int64_t fewer = count / 8;
  const auto work = [](int64_t points) { return static_cast<double>(points) * std::log(points); };
  Times times = run_benchmark({variant<KnnRun>(kOursMpi, context.mpi_mesh, count),
                               variant<KnnRun>(kNLogN, context.mpi_mesh, fewer)},
                              rounds_of(context), 1);
  times[kNLogN] *= work(count) / work(fewer);
  return times;
}

Times measure_memory_of_convolution(const BenchContext& context, int64_t side) {
  return {{kOneRank, peak_bytes<ConvolutionRun>(first_rank_of(context), side)},
          {kOursGloo, peak_bytes<ConvolutionRun>(context.gloo_mesh, side)}};
}

Times measure_memory_of_attention(const BenchContext& context, int64_t tokens) {
  const DeviceMesh alone = first_rank_of(context);
  return {{kOneRank, peak_bytes<AttentionRun>(alone, tokens)},
          {kLinear, 4 * peak_bytes<AttentionRun>(alone, tokens / 4)},
          {kOursGloo, peak_bytes<AttentionRun>(context.gloo_mesh, tokens)}};
}

}  // namespace shardtensor::tools
