// Times array-style steps under `compile`, written as a user would write them. compile_peers.py has
// the same workloads for the peers, so change both files together.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <mpi.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <functional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "examples/common/errors.h"
#include "examples/common/program.h"
#include "tools/bench/run_benchmark.h"

ABSL_FLAG(std::string, only, "", "text that the names of the cases to run contain");
ABSL_FLAG(int, rounds, 11, "the number of samples of each case");
ABSL_FLAG(bool, uncompiled, false, "also times the same functions without compile");
ABSL_FLAG(std::string, report, "", "a file to write the figures to, as JSON");

namespace st = shardtensor;

namespace {

using st::ShardTensor;
using Fields = std::vector<ShardTensor>;

ShardTensor chain(const ShardTensor& x, const ShardTensor& y) {
  const ShardTensor t = st::tanh(x * y + 0.5) * x - y;
  return st::sum(st::sqrt(t * t + 1) * 0.25 - x);
}

ShardTensor periodic_laplacian(const ShardTensor& u) {
  return st::roll(u, 1, 0) + st::roll(u, -1, 0) + st::roll(u, 1, 1) + st::roll(u, -1, 1) - 4 * u;
}

std::pair<ShardTensor, ShardTensor> gray_scott(const ShardTensor& u, const ShardTensor& v) {
  const ShardTensor r = u * v * v;
  return {u + 0.16 * periodic_laplacian(u) - r + 0.035 * (1 - u),
          v + 0.08 * periodic_laplacian(v) + r - 0.1 * v};
}

ShardTensor sum_of_squares(const ShardTensor& v) { return st::sum(v * v); }

constexpr int64_t kRadius = 4;
constexpr std::array<double, kRadius + 1> kWeights = {-205.0 / 72, 8.0 / 5, -1.0 / 5, 8.0 / 315,
                                                      -1.0 / 560};

ShardTensor wave(const ShardTensor& u, const ShardTensor& before, const ShardTensor& c) {
  const ShardTensor padded = st::pad(u, {kRadius, kRadius, kRadius});
  const auto shifted = [&](int along, int64_t offset) {
    ShardTensor part = padded;
    for (int dim = 0; dim < 3; ++dim) {
      const int64_t start = kRadius + (dim == along ? offset : 0);
      part = st::slice(part, dim, start, start + u.shape()[dim]);
    }
    return part;
  };
  ShardTensor laplacian = 3 * kWeights[0] * u;
  for (int64_t k = 1; k <= kRadius; ++k) {
    laplacian = laplacian + kWeights[k] * (shifted(0, -k) + shifted(0, k) + shifted(1, -k) +
                                           shifted(1, k) + shifted(2, -k) + shifted(2, k));
  }
  return 2 * u - before + c * laplacian;
}

// This takes the same step as a kernel, which overwrites the older field, as the peers do.
void wave_in_place(const ShardTensor& u, const ShardTensor& before, const ShardTensor& c) {
  st::for_each_cell(before, u, c, [](float& next, st::At<float> at, float speed) {
    float laplacian = static_cast<float>(3 * kWeights[0]) * at(0, 0, 0);
    for (int k = 1; k <= kRadius; ++k) {
      laplacian += static_cast<float>(kWeights[k]) * (at(-k, 0, 0) + at(k, 0, 0) + at(0, -k, 0) +
                                                      at(0, k, 0) + at(0, 0, -k) + at(0, 0, k));
    }
    next = 2 * at(0, 0, 0) - next + speed * laplacian;
  });
}

// This has the form of an equation of state for sea water, in temperature, salinity and pressure.
// The coefficients are for timing only. It has 84 operators.
ShardTensor density(const ShardTensor& t, const ShardTensor& s, const ShardTensor& p) {
  const ShardTensor s15 = s * st::sqrt(s);
  const ShardTensor at_surface = 1000 +
                                 t * (7e-2 + t * (-9e-3 + t * (1e-4 + t * (-1e-6 + t * 7e-9)))) +
                                 s * (0.8 + t * (-4e-3 + t * (8e-5 + t * (-8e-7 + t * 5e-9)))) +
                                 s15 * (-6e-3 + t * (1e-4 + t * -2e-6)) + 5e-4 * s * s;
  const ShardTensor k0 = 2e4 + t * (150 + t * (-2 + t * (1e-2 + t * -5e-5))) +
                         s * (55 + t * (-0.6 + t * (1e-2 + t * -6e-5))) +
                         s15 * (8e-2 + t * (2e-2 + t * -5e-4));
  const ShardTensor k1 =
      3 + t * (1e-3 + t * (1e-4 + t * -6e-7)) + s * (2e-3 + t * (-1e-5 + t * -2e-6)) + 2e-4 * s15;
  const ShardTensor k2 = 9e-5 + t * (-6e-6 + t * 5e-8) + s * (-1e-6 + t * (2e-8 + t * 9e-10));
  return at_surface / (1 - p / (k0 + p * (k1 + p * k2)));
}

ShardTensor nonlinear_diffusion(const ShardTensor& u) {
  const ShardTensor k = 0.05 + 0.1 * u * u;
  const auto divergence = [&](int dim) {
    const ShardTensor flux = 0.5 * (k + st::roll(k, -1, dim)) * (st::roll(u, -1, dim) - u);
    return flux - st::roll(flux, 1, dim);
  };
  return u + divergence(0) + divergence(1);
}

// A sample takes `steps` steps from the inputs, which it leaves as they are, and returns the
// results. The field therefore never decays into subnormal numbers.
using Sample = std::function<Fields(const Fields& inputs, int steps)>;

template <typename... Args, typename Result>
std::function<Result(Args...)> compile_if(bool is_compiled, Result (*fn)(Args...)) {
  if (is_compiled) return st::compile(fn);
  return fn;
}

ShardTensor leaf(const ShardTensor& x) { return x.detach().set_requires_grad(true); }

Sample chain_sample(bool is_compiled) {
  return [fn = compile_if(is_compiled, chain)](const Fields& in, int /*steps*/) {
    return Fields{fn(in[0], in[1])};
  };
}

Sample chain_gradient_sample(bool is_compiled) {
  return [fn = compile_if(is_compiled, chain)](const Fields& in, int /*steps*/) {
    const ShardTensor x = leaf(in[0]);
    const ShardTensor y = leaf(in[1]);
    fn(x, y).backward();
    return Fields{x.grad(), y.grad()};
  };
}

Sample gray_scott_sample(bool is_compiled) {
  return [step = compile_if(is_compiled, gray_scott)](const Fields& in, int steps) {
    ShardTensor u = in[0];
    ShardTensor v = in[1];
    for (int done = 0; done < steps; ++done) std::tie(u, v) = step(u, v);
    return Fields{u, v};
  };
}

Sample gray_scott_gradient_sample(bool is_compiled) {
  return [advance = gray_scott_sample(is_compiled), loss = compile_if(is_compiled, sum_of_squares)](
             const Fields& in, int steps) {
    const Fields start = {leaf(in[0]), leaf(in[1])};
    loss(advance(start, steps)[1]).backward();
    return Fields{start[0].grad(), start[1].grad()};
  };
}

Sample wave_sample(bool is_compiled) {
  return [step = compile_if(is_compiled, wave)](const Fields& in, int steps) {
    ShardTensor u = in[0];
    ShardTensor before = in[1];
    for (int done = 0; done < steps; ++done) before = std::exchange(u, step(u, before, in[2]));
    return Fields{u};
  };
}

Sample density_sample(bool is_compiled) {
  return [fn = compile_if(is_compiled, density)](const Fields& in, int steps) {
    ShardTensor result;
    for (int done = 0; done < steps; ++done) result = fn(in[0], in[1], in[2]);
    return Fields{result};
  };
}

Sample diffusion_sample(bool is_compiled) {
  return [step = compile_if(is_compiled, nonlinear_diffusion)](const Fields& in, int steps) {
    ShardTensor u = in[0];
    for (int done = 0; done < steps; ++done) u = step(u);
    return Fields{u};
  };
}

struct Range {
  double low;
  double high;
};

struct Workload {
  const char* name;
  Sample (*make_sample)(bool is_compiled);
  std::vector<Range> inputs;
};

struct Case {
  std::string name() const {
    return absl::StrFormat("%s, %s %s", workload.name, absl::StrJoin(shape, "x"), to_string(dtype));
  }

  Workload workload;
  st::Shape shape;
  int steps = 1;
  st::DType dtype = st::DType::kFloat32;
};

std::vector<Case> all_cases() {
  const std::vector<Range> operands = {{-1, 1}, {-1, 1}};
  const std::vector<Range> species = {{0.4, 1}, {0.05, 0.35}};
  const Workload reaction = {"Gray-Scott", gray_scott_sample, species};
  const Workload waves = {"wave", wave_sample, {{-1, 1}, {-1, 1}, {0.05, 0.1}}};
  const Workload sea_water = {"equation of state", density_sample, {{0, 30}, {30, 40}, {0, 500}}};
  return {
      {{"chain and sum", chain_sample, operands}, {4096, 4096}},
      {{"chain gradient", chain_gradient_sample, operands}, {4096, 4096}},
      {reaction, {2048, 2048}, 20},
      {{"Gray-Scott gradient", gray_scott_gradient_sample, species}, {2048, 2048}, 20},
      {waves, {256, 256, 256}, 8},
      {reaction, {128, 128}, 200},
      {sea_water, {1000, 1000}, 10, st::DType::kFloat64},
      {reaction, {1501, 1999}, 20, st::DType::kFloat64},
      {waves, {251, 245, 263}, 8},
      {{"nonlinear diffusion", diffusion_sample, {{0, 1}}}, {2048, 2048}, 20},
  };
}

// Returns a plane wave whose values fill `range`. Each `number` gives another wave.
template <typename T>
ShardTensor pattern(const st::ShardSpec& spec, int number, Range range) {
  return st::from_function<T>(spec, [=](const st::Shape& i) {
    double phase = number;
    for (int dim = 0; dim < i.size(); ++dim)
      phase += (0.11 + 0.07 * dim + 0.05 * number) * static_cast<double>(i[dim]);
    return range.low + (range.high - range.low) * (0.5 + 0.5 * std::sin(phase));
  });
}

// The squares are weighted by position, so that a shifted result has another checksum.
double checksum(const Fields& results) {
  double total = 0;
  for (const ShardTensor& x : results)
    total += st::sum(pattern<double>(x.spec(), 0, {0, 1}) * x * x).item<double>();
  return total;
}

double seconds_on_slowest_rank(const std::function<void()>& run) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  run();
  double seconds = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

// Returns the seconds for one step of `wave_in_place`, whose first steps have to reach `expected`.
double time_wave_kernel(const Fields& inputs, int steps, double expected) {
  const st::HaloOptions halo = {.width = {kRadius, kRadius, kRadius}};
  ShardTensor u = st::with_halo(inputs[0], halo);
  ShardTensor before = st::with_halo(inputs[1], halo);
  const auto step = [&] {
    wave_in_place(u, before, inputs[2]);
    std::swap(u, before);
  };
  for (int done = 0; done < steps; ++done) step();
  const bool is_right = std::abs(checksum({u}) / expected - 1) < 1e-5;
  return st::tools::run_benchmark({{"kernel", step, [=] { return is_right; }}},
                                  absl::GetFlag(FLAGS_rounds), steps)
      .at("kernel");
}

// Prints a case's figures, and returns them as a member of a JSON object.
std::string run_case(const Case& c, const st::DeviceMesh& mesh, bool is_root) {
  const st::ShardSpec spec(mesh, c.shape, {st::Shard(0)});
  const bool is_float32 = c.dtype == st::DType::kFloat32;
  Fields inputs;
  for (const Range& range : c.workload.inputs) {
    const int number = static_cast<int>(inputs.size());
    inputs.push_back((is_float32 ? pattern<float> : pattern<double>)(spec, number, range));
  }

  Fields results;
  const auto runner = [&](const Sample& sample, int steps) {
    return [&, steps] {
      results.clear();
      results = sample(inputs, steps);
    };
  };
  const Sample uncompiled = c.workload.make_sample(/*is_compiled=*/false);
  const Sample compiled = c.workload.make_sample(/*is_compiled=*/true);
  // This run also fills the pool, so that the first compiled call is not charged for page faults.
  const double expected = checksum(uncompiled(inputs, c.steps));
  const auto is_right = [&] {
    return std::abs(checksum(results) / expected - 1) < (is_float32 ? 1e-5 : 1e-12);
  };
  const auto seconds_per_step = [&](const Sample& sample, int rounds) {
    const st::tools::Variant variant = {c.name(), runner(sample, c.steps), is_right};
    return st::tools::run_benchmark({variant}, rounds, 1).at(variant.name) / c.steps;
  };

  // Two steps build every program, and the noise of a longer run would hide the time to build them.
  const std::function<void()> short_run = runner(compiled, std::min(c.steps, 2));
  const double first = seconds_on_slowest_rank(short_run);
  const double extra =
      first -
      st::tools::run_benchmark({{"later", short_run, [] { return true; }}}, 3, 1).at("later");
  const double ours = seconds_per_step(compiled, absl::GetFlag(FLAGS_rounds));
  const double total = checksum(results);
  std::string line = absl::StrFormat("%-40s %9.4f ms a step   first call %+7.1f ms   checksum %.9g",
                                     c.name(), ours * 1e3, extra * 1e3, total);
  std::string figures =
      absl::StrFormat(R"("ours": %g, "first call": %g, "steps": %d, "checksum": %.17g)", ours,
                      extra, c.steps, total);
  if (c.workload.make_sample == wave_sample) {
    const double seconds = time_wave_kernel(inputs, c.steps, expected);
    absl::StrAppendFormat(&line, "   as a kernel %.4f ms", seconds * 1e3);
    absl::StrAppendFormat(&figures, R"(, "kernel": %g)", seconds);
  }
  if (absl::GetFlag(FLAGS_uncompiled)) {
    const double seconds = seconds_per_step(uncompiled, 3);
    absl::StrAppendFormat(&line, "   uncompiled %.4f ms", seconds * 1e3);
    absl::StrAppendFormat(&figures, R"(, "uncompiled": %g)", seconds);
  }
  if (is_root) {
    absl::PrintF("%s\n", line);
    std::fflush(stdout);
  }
  return absl::StrFormat(R"("%s": {%s})", c.name(), figures);
}

void run_cases(st::World& world) {
  if (absl::GetFlag(FLAGS_rounds) < 1) examples::fail_argument("--rounds has to be 1 or more");
  const std::string only = absl::GetFlag(FLAGS_only);
  const st::DeviceMesh mesh(world, {-1}, {.backend = st::Backend::kMpi});
  std::vector<std::string> members;
  for (const Case& c : all_cases()) {
    if (c.name().find(only) == std::string::npos) continue;
    members.push_back(run_case(c, mesh, world.rank() == 0));
    st::release_cached_memory();
  }
  if (members.empty()) examples::fail_argument("no case has \"%s\" in its name", only);

  const std::string report = absl::GetFlag(FLAGS_report);
  world.agree([&] {
    if (world.rank() != 0 || report.empty()) return;
    if (!(std::ofstream(report) << "{\n" << absl::StrJoin(members, ",\n") << "\n}\n" << std::flush))
      throw st::Error(st::ErrorCode::kIo, "cannot write the report to \"" + report + "\"");
  });
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: mpirun -n 2 compile_bench [OPTIONS]\nTimes array-style steps under compile.",
      run_cases);
}
