#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using std::numbers::pi;
using TransformFn = std::function<ShardTensor(const ShardTensor&)>;
using MatrixEntry = std::function<std::complex<double>(double k, double j)>;

ShardTensor signal_under(const ShardSpec& spec, uint64_t seed = 1) {
  return uniform(spec, {.low = -1, .generator = Generator(seed)});
}

ShardTensor complex_signal_under(const ShardSpec& spec) {
  return complex(signal_under(spec, 1), signal_under(spec, 2));
}

std::vector<std::complex<double>> complex_values_in(const ShardTensor& x) {
  const Tensor whole = x.full_tensor().to(Device::cpu());
  return whole.astype(DType::kComplex128).to_vector<std::complex<double>>();
}

double largest_gap(const ShardTensor& a, const ShardTensor& b) {
  return a.shape() == b.shape() ? max(abs(a - b)).item<double>() : HUGE_VAL;
}

// Returns how far `y` is from the direct sums over the lines of `x` along `dim`.
double gap_to_direct_sums(const ShardTensor& y, const ShardTensor& x, int dim,
                          const MatrixEntry& entry) {
  const auto in = complex_values_in(transpose(x, dim, -1));
  const auto out = complex_values_in(transpose(y, dim, -1));
  const int64_t n = x.shape()[dim];
  const int64_t length = y.shape()[dim];
  double gap = 0;
  for (int64_t k = 0; k < length; ++k) {
    std::vector<std::complex<double>> sums(in.size() / n);
    for (int64_t j = 0; j < n; ++j) {
      const std::complex<double> factor = entry(static_cast<double>(k), static_cast<double>(j));
      for (size_t line = 0; line < sums.size(); ++line) sums[line] += factor * in[line * n + j];
    }
    for (size_t line = 0; line < sums.size(); ++line) {
      const double error = std::abs(sums[line] - out[line * length + k]);
      if (!(error <= gap)) gap = std::isnan(error) ? HUGE_VAL : error;
    }
  }
  return gap;
}

// These are the definitions in SciPy's manual, for the default norm.
MatrixEntry scipy_entry(bool is_sine, int type, int64_t length) {
  return [=, n = static_cast<double>(length)](double k, double j) {
    if (type == 4) {
      const double angle = pi * (2 * k + 1) * (2 * j + 1) / (4 * n);
      return 2 * (is_sine ? std::sin(angle) : std::cos(angle));
    }
    if (is_sine) {
      if (type == 1) return 2 * std::sin(pi * (k + 1) * (j + 1) / (n + 1));
      if (type == 2) return 2 * std::sin(pi * (k + 1) * (2 * j + 1) / (2 * n));
      return (j == n - 1 ? 1 : 2) * std::sin(pi * (2 * k + 1) * (j + 1) / (2 * n));
    }
    if (type == 1) return (j == 0 || j == n - 1 ? 1 : 2) * std::cos(pi * k * j / (n - 1));
    if (type == 2) return 2 * std::cos(pi * k * (2 * j + 1) / (2 * n));
    return (j == 0 ? 1 : 2) * std::cos(pi * (2 * k + 1) * j / (2 * n));
  };
}

void for_each_trig_kind(const std::function<void(bool is_sine, int type)>& fn) {
  for (int index = 0; index < 8; ++index) fn(index >= 4, index % 4 + 1);
}

DeviceMesh transform_mesh(const World& world) {
  return DeviceMesh(world, {-1, world.size() == 4 ? 2 : 1}, on_backend());
}

TEST_CASE("Fourier transforms match direct sums for every radix and memory order", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    for (const int64_t n : {1, 2, 3, 4, 5, 6, 7, 8, 14, 16, 18, 22, 30, 48, 64, 70, 96, 128, 160}) {
      const auto wave = [n = static_cast<double>(n)](double k, double j) {
        return std::polar(1.0, -2 * pi * std::fmod(k * j, n) / n);
      };
      // Along dimension 0, the elements of a line are far apart.
      for (int dim = n == 18 ? 0 : 1; dim < 3; ++dim) {
        const Shape shape = std::array{Shape{n, 1, 4099}, Shape{2, n, 11}, Shape{3, 3, n}}[dim];
        const ShardTensor z = complex_signal_under(ShardSpec(mesh, shape, {Shard(0)}));
        for (const DType dtype : {DType::kComplex128, DType::kComplex64}) {
          set_context(to_string(z) + " as " + to_string(dtype));
          const double tolerance = dtype == DType::kComplex64 ? 2e-5 : 1e-13;
          const ShardTensor x = astype(z, dtype);
          const ShardTensor spectrum = fft(x, {.dim = dim});
          const ShardTensor half = rfft(real(x), {.dim = dim});
          EXPECT(gap_to_direct_sums(spectrum, x, dim, wave) < tolerance);
          EXPECT(gap_to_direct_sums(half, real(x), dim, wave) < tolerance);
          EXPECT(largest_gap(ifft(spectrum, {.dim = dim}), x) < tolerance / 10);
          EXPECT(largest_gap(irfft(half, {.n = n, .dim = dim}), real(x)) < tolerance / 10);
        }
      }
    }
  });
}

TEST_CASE("sine and cosine transforms match SciPy's sums, and their inverses undo them",
          "[ranks][devices]") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh = transform_mesh(world);
    const std::vector<ShardTensor> inputs = {
        signal_under(ShardSpec(mesh, {12, 9}, {Shard(0), Shard(1)})),
        astype(signal_under(ShardSpec(mesh, {10, 9}, {Shard(1), Replicate()})), DType::kFloat32),
        complex_signal_under(ShardSpec(mesh, {2, 3}, {Partial(), Shard(0)})),
        signal_under(ShardSpec(mesh, {7}, {Shard(0), Replicate()})),
        randint(ShardSpec(mesh, {4, 2}, {Shard(0), Shard(0)}), 0, 3, {.generator = Generator(1)})};
    for_each_trig_kind([&](bool is_sine, int type) {
      for (const ShardTensor& x : inputs) {
        set_context((is_sine ? "dst " : "dct ") + std::to_string(type) + " of " + to_string(x));
        const double tolerance = x.dtype() == DType::kFloat32 ? 1e-5 : 1e-13;
        const DctOptions options = {.type = type, .dim = 0};
        const ShardTensor y = (is_sine ? dst : dct)(x, options, {});
        EXPECT_EQ(y.dtype(), x.dtype() == DType::kInt64 ? DType::kFloat64 : x.dtype());
        EXPECT(gap_to_direct_sums(y, x, 0, scipy_entry(is_sine, type, x.shape()[0])) < tolerance);
        EXPECT(largest_gap((is_sine ? idst : idct)(y, options, {}), x) < tolerance);
      }
    });
  });
}

TEST_CASE("sine and cosine transforms take norms, lengths and several dimensions",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = signal_under(ShardSpec(mesh, {6, 3, 5}, {Shard(0)}));
    const ShardTensor identity = eye(ShardSpec(mesh, {6, 6}, {Shard(0)}));
    for_each_trig_kind([&](bool is_sine, int type) {
      set_context((is_sine ? "dst " : "dct ") + std::to_string(type));
      const auto one = is_sine ? dst : dct;
      const auto all = is_sine ? dstn : dctn;
      const ShardTensor matrix = one(identity, {.type = type, .norm = FftNorm::kOrtho}, {});
      EXPECT(largest_gap(matmul(matrix, transpose(matrix)), identity) < 1e-14);
      const double period = type != 1 ? 10 : is_sine ? 12 : 8;
      EXPECT(largest_gap(one(x, {.type = type, .norm = FftNorm::kForward}, {}),
                         one(x, {.type = type}, {}) / period) < 1e-14);
      EXPECT(largest_gap(all(x, {.type = type, .n = {4, 7}, .dims = {2, 0}}, {}),
                         one(one(pad(slice(x, 2, 0, 4), {{0, 1}, 0, 0}), {.type = type}, {}),
                             {.type = type, .dim = 0}, {})) < 1e-13);
      for (const FftNorm norm : {FftNorm::kOrtho, FftNorm::kForward}) {
        const DctnOptions options = {.type = type, .norm = norm};
        EXPECT(largest_gap((is_sine ? idstn : idctn)(all(x, options, {}), options, {}), x) < 1e-14);
      }
    });
    // SciPy's manual gives this example.
    EXPECT(largest_gap(dct(along(mesh, {4, 3, 5, 10}, DType::kFloat64), {.type = 1}),
                       along(mesh, {30, -8, 6, -2}, DType::kFloat64)) < 1e-14);
  });
}

TEST_CASE("the derivatives of sine and cosine transforms match finite differences",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {4, 5}, {Shard(0)});
    const ShardTensor direction = signal_under(spec, 2);
    for_each_trig_kind([&](bool is_sine, int type) {
      for (const FftNorm norm : {FftNorm::kBackward, FftNorm::kOrtho}) {
        set_context((is_sine ? "dst " : "dct ") + std::to_string(type));
        const TransformFn loss = [&](const ShardTensor& x) {
          const ShardTensor modes = (is_sine ? dstn : dctn)(x, {.type = type, .norm = norm}, {});
          return sum(sin((is_sine ? idst : idct)(sin(modes), {type, 3, 0, norm}, {})));
        };
        const ShardTensor x = signal_under(spec).set_requires_grad();
        const ShardTensor slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6;
        EXPECT(largest_gap(sum(grad(compile(loss)(x), {x})[0] * direction), slope) < 1e-6);
        EXPECT(largest_gap(jvp(loss, x, direction).tangent, slope) < 1e-6);
      }
    });
  });
}

// Each wall is made by mirroring the solution, with a change of sign where it is held at 0.
TEST_CASE("sine and cosine transforms solve Poisson's equation between walls", "[ranks][devices]") {
  struct Walls {
    bool is_sine;
    int type;
    // Ghost cells are these multiples of the cells at this depth.
    double low;
    double high;
    int64_t depth;
    // The angle of mode k is pi * (k + shift) / (n + extra).
    double shift;
    double extra;
  };
  const std::vector<Walls> kinds = {{true, 1, 0, 0, 0, 1, 1},     {true, 2, -1, -1, 0, 1, 0},
                                    {false, 1, 1, 1, 1, 0, -1},   {false, 2, 1, 1, 0, 0, 0},
                                    {false, 4, 1, -1, 0, 0.5, 0}, {true, 4, -1, 1, 0, 0.5, 0}};
  on_ranks({4}, [&](World& world) {
    const ShardSpec spec(transform_mesh(world), {8, 7, 6}, {Shard(0), Shard(2)});
    const ShardTensor u = signal_under(spec);
    for (const Walls& walls : kinds) {
      set_context((walls.is_sine ? "dst " : "dct ") + std::to_string(walls.type));
      // The first two dimensions have walls, and the last is periodic.
      ShardTensor f = roll(u, 1, 2) + roll(u, -1, 2) - 6 * u;
      for (const int dim : {0, 1}) {
        const int64_t n = u.shape()[dim];
        const auto row = [&](int64_t index) { return slice(u, dim, index, index + 1); };
        f = f + concatenate({walls.low * row(walls.depth), slice(u, dim, 0, -1)}, dim) +
            concatenate({slice(u, dim, 1), walls.high * row(n - 1 - walls.depth)}, dim);
      }
      f = f.redistribute(spec);
      const DctnOptions options = {.type = walls.type, .dims = {0, 1}};
      const ShardTensor modes = rfft((walls.is_sine ? dstn : dctn)(f, options, {}));
      modes *= from_function<double>(modes.spec(), [&](const Shape& k) {
        const auto angle = [&](int dim) {
          return pi * (static_cast<double>(k[dim]) + walls.shift) /
                 (static_cast<double>(spec.shape()[dim]) + walls.extra);
        };
        const double along_period = std::cos(2 * pi * static_cast<double>(k[2]) / 6);
        const double eigenvalue = 2 * (std::cos(angle(0)) + std::cos(angle(1)) + along_period - 3);
        return eigenvalue == 0 ? 0 : 1 / eigenvalue;
      });
      const ShardTensor found = (walls.is_sine ? idstn : idctn)(irfft(modes), options, {});
      EXPECT_EQ(found.spec(), spec);
      // If no wall fixes a value, the solution is known only up to a constant.
      const ShardTensor error = found - u;
      EXPECT(largest_gap(error, zeros(spec) + (walls.shift == 0 ? mean(error) : Operand(0))) <
             1e-13);
    }
  });
}

// Returns every way to place a tensor on a mesh of two axes, without `Partial`.
std::vector<std::vector<Placement>> placement_pairs(int ndim) {
  std::vector<std::vector<Placement>> pairs;
  const auto placement = [](int dim) { return dim < 0 ? Replicate() : Shard(dim); };
  for (int first = -1; first < ndim; ++first) {
    for (int second = -1; second < ndim; ++second)
      pairs.push_back({placement(first), placement(second)});
  }
  return pairs;
}

TEST_CASE("a round trip returns to the spec that it started from", "[ranks][devices]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh mesh = transform_mesh(world);
    const auto check = [&](const Shape& shape, const Shape& n, const Dims& dims) {
      for (const std::vector<Placement>& placements : placement_pairs(shape.size())) {
        const ShardSpec spec(mesh, shape, placements, Cuts::balanced());
        const ShardTensor x = signal_under(spec);
        set_context(to_string(x) + " with the lengths " + to_string(n));
        const auto doubled = [](const ShardTensor& y) { return full(y.spec(), 2.0) * y; };
        const TransformFn real_trip = [&](const ShardTensor& u) {
          return irfftn(doubled(rfftn(u, {.dims = dims})), {n, dims});
        };
        for (const ShardTensor& y :
             {ifftn(doubled(fftn(x, {.dims = dims})), {.dims = dims}),
              idctn(doubled(dctn(x, {.dims = dims})), {.dims = dims}), compile(real_trip)(x)}) {
          EXPECT_EQ(y.placements(), placements);
          if (shape.size() > 1) EXPECT_EQ(y.spec(), spec);
          EXPECT(largest_gap(y, 2 * x) < 1e-13);
        }
      }
    };
    check({4, 5, 6}, {4, 5, 6}, {});
    check({4, 5, 7}, {5, 7}, {1, 2});
    check({2, 7}, {7}, {1});
    check({6}, {6}, {});
  });
}

TEST_CASE("a round trip takes no more all-to-alls than it needs", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh = transform_mesh(world);
    // On this mesh, a move along one axis is one message.
    const auto moves = [&](const Shape& shape, const std::vector<Placement>& placements,
                           const TransformFn& trip) {
      const ShardTensor x = signal_under(ShardSpec(mesh, shape, placements));
      set_context(to_string(x));
      const int64_t before = world.traffic().messages_sent;
      EXPECT_EQ(trip(x).spec(), x.spec());
      return world.traffic().messages_sent - before;
    };
    const auto complex_trip = [](const Dims& dims) -> TransformFn {
      return [=](const ShardTensor& x) { return ifftn(fftn(x, {.dims = dims}), {.dims = dims}); };
    };
    const auto real_trip = [](const Dims& dims) -> TransformFn {
      return [=](const ShardTensor& x) { return irfftn(rfftn(x, {.dims = dims}), {.dims = dims}); };
    };
    for (int dim = 0; dim < 3; ++dim) {
      const std::vector slabs = {Shard(dim), Replicate()};
      EXPECT_EQ(moves({4, 4, 4}, slabs, complex_trip({})), 2);
      // The real dimension has to be whole first, so another is sharded before its turn.
      EXPECT_EQ(moves({4, 4, 4}, slabs, real_trip({})), dim == 2 ? 4 : 2);
      EXPECT_EQ(moves({4, 4, 4}, slabs, real_trip({1, 2})), dim == 0 ? 0 : 2);
      EXPECT_EQ(moves({4, 4, 4}, slabs, complex_trip(dim)), 2);
      EXPECT_EQ(moves({4, 4, 4}, {Shard(dim), Shard((dim + 1) % 3)}, complex_trip({})), 4);
    }
    EXPECT_EQ(moves({4, 4, 4}, {Shard(0), Shard(1)}, real_trip({})), 4);
    EXPECT_EQ(moves({2, 4, 4, 4}, {Shard(0), Shard(2)}, real_trip({2, 3})), 2);
    // The inverses may come in any order.
    moves({4, 4}, {Shard(0), Replicate()}, [](const ShardTensor& x) {
      return idst(idct(dst(dct(x, {.dim = 1}), {.dim = 0}), {.dim = 1}), {.dim = 0});
    });
  });
}

TEST_CASE("a spectrum that was made afresh returns along the usual way", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh = transform_mesh(world);
    for (int dim = 0; dim < 3; ++dim) {
      for (const Placement second : {Replicate(), Shard((dim + 1) % 3)}) {
        const ShardSpec spec(mesh, {4, 4, 4}, {Shard(dim), second});
        const ShardSpec modes = fftn(zeros(spec)).spec();
        EXPECT_EQ(modes.placements()[0], Shard((dim + 1) % 3));
        EXPECT_EQ(ifftn(zeros(modes)).spec(), spec);
      }
    }
  });
}

TEST_CASE("a forward transform returns only to a spectrum of its own lengths", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {6, 4}, {Shard(0)});
    const ShardTensor field = irfftn(complex_signal_under(spec));
    EXPECT_EQ(field.placements()[0], Shard(0));
    EXPECT_EQ(rfftn(field).spec(), spec);
    EXPECT_EQ(fftn(field).placements()[0], Shard(1));
    EXPECT_EQ(ifftn(fftn(field)).spec(), field.spec());
  });
}

TEST_CASE("a gradient has no origin, whether or not it was compiled", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {6, 4}, {Shard(0)});
    const ShardTensor modes = fft(signal_under(spec), {.dim = 0});
    const TransformFn loss = [&](const ShardTensor& w) { return sum(real(w * modes)); };
    for (const TransformFn& fn : {loss, TransformFn(compile(loss))}) {
      const ShardTensor w = complex_signal_under(modes.spec()).set_requires_grad();
      EXPECT_EQ(ifft(grad(fn(w), {w})[0], {.dim = 0}).spec(), modes.spec());
      fn(w).backward();
      EXPECT_EQ(ifft(w.grad(), {.dim = 0}).spec(), modes.spec());
    }
  });
}

// Multiplies the channels of each low mode by a matrix, as a Fourier neural operator does.
ShardTensor spectral_convolution(const ShardTensor& x, const ShardTensor& weight) {
  const FftnOptions low = {.n = {x.shape()[2], x.shape()[3]},
                           .modes = {weight.shape()[2] / 2, weight.shape()[3]}};
  return irfftn(einsum("bixy,ioxy->boxy", {rfftn(x, low), weight}), low);
}

TEST_CASE("a spectral convolution keeps the layout of its field, whatever that of its weights",
          "[ranks][devices]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh mesh = transform_mesh(world);
    const auto drawn = [&](const Shape& shape, const std::vector<Placement>& placements) {
      return ShardSpec(mesh, shape, placements, Cuts::balanced());
    };
    const std::vector whole = {Replicate(), Replicate()};
    const ShardTensor field = signal_under(drawn({2, 3, 10, 8}, whole)).set_requires_grad();
    const std::vector<std::vector<Placement>> pairs = placement_pairs(4);
    // The ranks sum one mode each way, and transpose four.
    for (const int64_t m : {1, 4}) {
      const ShardTensor weight = complex_signal_under(drawn({3, 3, 2 * m, m}, whole));
      const ShardTensor padded = concatenate(
          {slice(weight, 2, 0, m), zeros(drawn({3, 3, 10 - 2 * m, m}, whole)), slice(weight, 2, m)},
          2);
      const ShardTensor expected = irfftn(
          einsum("bixy,ioxy->boxy", {slice(rfftn(field, {.dims = {2, 3}}), 3, 0, m), padded}),
          {.n = {10, 8}});
      const ShardTensor slope = grad(sum(sin(expected)), {field})[0];
      for (size_t index = 0; index < pairs.size(); ++index) {
        const ShardTensor x = signal_under(drawn(field.shape(), pairs[index])).set_requires_grad();
        const ShardTensor w = weight.redistribute(pairs[index * 7 % pairs.size()]);
        set_context(to_string(x) + " and " + to_string(w));
        const ShardTensor y =
            index % 2 == 0 ? spectral_convolution(x, w) : compile(spectral_convolution)(x, w);
        EXPECT_EQ(y.spec(), x.spec());
        EXPECT(largest_gap(y, expected) < 1e-13);
        EXPECT(largest_gap(grad(sum(sin(y)), {x})[0], slope) < 1e-13);
      }
    }
  });
}

TEST_CASE("transforms of low modes send only those", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    for (const int dim : {2, 3}) {
      const ShardTensor x =
          signal_under(ShardSpec(mesh, {1, 3, 256, 128}, {Shard(dim)})).set_requires_grad();
      // The modes are summed once each way. Sharded weights also gather their products.
      for (const Placement placement : {Replicate(), Shard(2)}) {
        const ShardTensor w =
            complex_signal_under(ShardSpec(mesh, {3, 3, 8, 4}, {placement})).set_requires_grad();
        const auto layer = [&] { spectral_convolution(x, w).backward(x.detach()); };
        const int64_t modes = 3 * 8 * 4 * 16;
        EXPECT_EQ(received_in(world, layer), placement.is_shard() ? 5 * modes / 2 : 2 * modes);
      }
    }
    // Many modes are transposed, after the whole dimensions have shrunk and before they grow.
    const ShardTensor x = signal_under(ShardSpec(mesh, {8, 16, 16}, {Shard(0)}));
    const FftnOptions many = {.n = x.shape(), .modes = {3, 2, 2}};
    const ShardTensor out = empty(x.spec(), DType::kComplex128);
    EXPECT_EQ(received_in(world, [&] { ifftn(fftn(x, many), many, out); }), 2 * 8 * 4 * 4 * 16 / 4);
    EXPECT(largest_gap(fftn(out, many), fftn(x, many)) < 1e-13);
  });
}

TEST_CASE("a field that was made from low modes keeps its layout through them", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const FftnOptions low = {.n = {16, 16}, .modes = {2, 2}};
    const ShardSpec spec(mesh, {16, 16}, {Shard(0)});
    const ShardTensor modes = complex_signal_under(ShardSpec(mesh, {4, 2}, {Replicate()}));
    const ShardTensor field = irfftn(modes, low, empty(spec));
    EXPECT_EQ(irfftn(rfftn(field, low), low).spec(), spec);
  });
}

TEST_CASE("low modes of more lines than fit in the cache match the whole spectrum", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    const ShardTensor x = signal_under(ShardSpec(mesh, {700, 50}, {Shard(0)}));
    const ShardTensor low = rfft(x, {.modes = 3});
    EXPECT(largest_gap(low, slice(rfft(x), 1, 0, 3)) < 1e-13);
    EXPECT(largest_gap(irfft(low, {.n = 50, .modes = 3}), irfft(low, {.n = 50})) < 1e-13);
  });
}

TEST_CASE("transforms write to out, under any layout and in place", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = signal_under(ShardSpec(mesh, {6, 4, 8}, {Shard(0)}));
    const ShardTensor expected = rfftn(x);
    for (const Placement placement : {Shard(0), Shard(1), Shard(2), Replicate(), Partial()}) {
      set_context(to_string(placement));
      const ShardTensor out = empty(ShardSpec(mesh, {6, 4, 5}, {placement}), DType::kComplex128);
      EXPECT(rfftn(x, {}, out).shared_state() == out.shared_state());
      EXPECT(largest_gap(out, expected) < 1e-13);
      const ShardTensor narrow = empty(ShardSpec(mesh, x.shape(), {placement}), DType::kFloat32);
      irfftn(out, {}, narrow);
      EXPECT(largest_gap(narrow, x) < 1e-7);
    }
    const ShardTensor field = with_halo(x, {.width = {1, 1, 1}});
    ShardTensor before;
    compile([&] {
      before = 2 * field;
      dctn(field, {.dims = {1, 2}}, field);
      field *= 3;
    })();
    EXPECT(largest_gap(before, 2 * x) == 0);
    EXPECT(largest_gap(field, 3 * dctn(x, {.dims = {1, 2}})) == 0);
    const ShardTensor shifted = clone(x);
    dst(slice(shifted, 1, 0, 3), {}, slice(shifted, 1, 1, 4));
    EXPECT(largest_gap(slice(shifted, 1, 1, 4), dst(slice(x, 1, 0, 3))) == 0);

    const ShardTensor leaf = clone(x).set_requires_grad();
    const ShardTensor out = empty_like(x);
    dstn(leaf, {.norm = FftNorm::kOrtho}, out);
    EXPECT(largest_gap(grad(sum(out * out), {leaf})[0], 2 * x) < 1e-13);
  });
}

TEST_CASE("transforms refuse bad arguments, and pass ranks outside the mesh by", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {2}, {2, 0}, on_backend());
    const ShardTensor x = signal_under(ShardSpec(mesh, {4, 1}, {Shard(0)}));
    EXPECT_ERROR(dst(x, {.type = 5}), "dst", "type is 5", "1, 2, 3 or 4");
    EXPECT_ERROR(idctn(x, {.type = 1}), "idctn", "dimension 1 is 1", "2 or more");
    EXPECT_ERROR(rfft(x, {.dim = 0}, x), "rfft", "[4, 1]", "[3, 1]");
    EXPECT_ERROR(fft(x, {}, x), "fft", "complex128", "float64");
    EXPECT_ERROR(fft(x, {.dim = 0, .modes = 3}), "fft", "3 modes", "at most 2");
    EXPECT_ERROR(rfft(x, {.modes = 0}), "rfft", "0 modes", "at least 1");
    EXPECT_ERROR(rfftn(x, {.dims = 0, .modes = {1, 1}}), "rfftn", "modes [1, 1]", "1 dimensions");
    EXPECT_ERROR(irfftn(x, {.modes = {2, 1}}), "irfftn", "give n");
    EXPECT_ERROR(irfftn(x, {.n = {8, 8}, .modes = {4, 1}}), "irfftn", "shape [8, 1]");
    const FftOptions mean_only = {.n = 4, .dim = 0, .modes = 1};
    const ShardTensor level = irfft(rfft(x, mean_only), mean_only);
    EXPECT_EQ(level.spec(), x.spec());
    if (mesh.is_member()) EXPECT(largest_gap(level, zeros(x.spec()) + mean(x)) < 1e-15);
    const ShardTensor out = empty_like(x);
    idstn(dstn(x), {}, out);
    if (mesh.is_member()) EXPECT(largest_gap(out, x) < 1e-14);
    const ShardTensor none = zeros(ShardSpec(mesh, {4, 0}, {Shard(0)}));
    EXPECT_EQ(idct(dct(none, {.dim = 0}), {.dim = 0}).spec(), none.spec());
  });
}

}  // namespace
}  // namespace shardtensor::test
