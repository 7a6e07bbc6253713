#include <algorithm>
#include <cmath>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/cg_by_hand.h"

namespace shardtensor::tools {
namespace {

PerDimension<int64_t> one_cell_around(const ShardTensor& u) {
  return std::vector<int64_t>(u.ndim(), 1);
}

ShardTensor poisson_by_operators(const ShardTensor& u) {
  const ShardTensor padded = pad(u, one_cell_around(u));
  const auto shifted = [&](int along, int64_t offset) {
    ShardTensor part = padded;
    for (int dim = 0; dim < u.ndim(); ++dim) {
      const int64_t start = dim == along ? 1 + offset : 1;
      part = slice(part, dim, start, start + u.shape()[dim]);
    }
    return part;
  };
  ShardTensor result = 2 * u.ndim() * u;
  for (int dim = 0; dim < u.ndim(); ++dim) result = result - shifted(dim, -1) - shifted(dim, 1);
  return result;
}

ShardTensor poisson_by_stencil(const ShardTensor& out, const ShardTensor& field) {
  if (field.ndim() == 2) {
    stencil<double>(out, field, [](At<double> u) {
      return 4 * u(0, 0) - u(-1, 0) - u(1, 0) - u(0, -1) - u(0, 1);
    });
  } else {
    stencil<double>(out, field, [](At<double> u) {
      return 6 * u(0, 0, 0) - u(-1, 0, 0) - u(1, 0, 0) - u(0, -1, 0) - u(0, 1, 0) - u(0, 0, -1) -
             u(0, 0, 1);
    });
  }
  return out;
}

enum class PoissonStyle : uint8_t { kOperators, kCompiled, kStencil };

Times time_cg(const DeviceMesh& mesh, int rounds, const PoissonProblem& problem,
              PoissonStyle style) {
  const ShardSpec spec(mesh, std::vector(problem.dims, problem.side), {Shard(0)});
  ShardTensor b = from_function<double>(spec, [](const Shape& i) {
    return i.size() == 3 ? poisson_source(i[0], i[1], i[2]) : poisson_source(0, i[0], i[1]);
  });
  CgByHand by_hand(b);
  LinearMap apply = poisson_by_operators;
  if (style == PoissonStyle::kCompiled) apply = compile(poisson_by_operators);
  if (style == PoissonStyle::kStencil) {
    b = with_halo(b, {.width = one_cell_around(b)});
    apply = [out = empty_like(b)](const ShardTensor& u) { return poisson_by_stencil(out, u); };
  }

  SolverResult result;
  const auto solve = [&] {
    result =
        cg(apply, b, {.rtol = 0, .max_iterations = kPoissonIterations, .must_converge = false});
  };
  const auto matches = [&] {
    const ShardTensor error = result.x - from_local(by_hand.solution(), spec);
    return norm(error).item<double>() < 1e-9 * norm(result.x).item<double>() &&
           result.iterations == kPoissonIterations;
  };
  // A sample of a large grid has many iterations, so a few are enough.
  const bool is_large = problem.dims == 3;
  Times times =
      run_benchmark({{kOurs, solve, matches}, {kPlainLoop, [&] { by_hand.solve(); }, matches}},
                    is_large ? (rounds + 3) / 4 : rounds, is_large ? 1 : 10);
  for (auto& [variant, seconds] : times) seconds /= kPoissonIterations;
  times[kChecksum] = norm(result.x).item<double>();
  return times;
}

std::vector<BenchCase> cg_cases() {
  std::vector<BenchCase> cases;
  for (const PoissonProblem& problem : kPoissonProblems) {
    const auto add = [&](const char* way, PoissonStyle style) {
      cases.push_back({std::string(problem.name) + way, [=](const DeviceMesh& mesh, int rounds) {
                         return time_cg(mesh, rounds, problem, style);
                       }});
    };
    add(", operators", PoissonStyle::kOperators);
    add(", compiled", PoissonStyle::kCompiled);
    add(", stencil", PoissonStyle::kStencil);
  }
  return cases;
}

const RegisteredCases kCgCases(cg_cases());

}  // namespace
}  // namespace shardtensor::tools
