// These tests compare every operator and its first and second derivatives with NumPy, under every
// placement.

#include "tests/support/operator_table.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "shardtensor/base/strided/combine.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

using Number = std::complex<double>;

Tensor read_tensor(std::istream& in) {
  std::string dtype;
  in >> dtype;
  if (dtype == "none") return {};
  int ndim = 0;
  in >> ndim;
  Shape shape = Shape::filled(ndim, 0);
  for (int64_t& extent : shape) in >> extent;
  std::string digits;
  in >> digits;
  Tensor tensor = Tensor::empty(shape, internal::parse_dtype(dtype));
  for (size_t byte = 0; byte < digits.size() / 2; ++byte) {
    static_cast<uint8_t*>(tensor.raw_data())[byte] =
        static_cast<uint8_t>(std::stoi(digits.substr(1 + 2 * byte, 2), nullptr, 16));
  }
  return tensor;
}

struct Case {
  explicit Case(const char* text) {
    std::istringstream in(text);
    int count = 0;
    in >> row >> dtypes >> is_coarse >> count;
    result = read_tensor(in);
    weights = read_tensor(in);
    tangent = read_tensor(in);
    for (auto* list : {&inputs, &gradients, &directions, &hessian_products})
      std::generate_n(std::back_inserter(*list), count, [&] { return read_tensor(in); });
  }

  int row = 0;
  std::string dtypes;
  bool is_coarse = false;
  Tensor result;
  Tensor weights;
  std::vector<Tensor> inputs;
  std::vector<Tensor> gradients;
  Tensor tangent;
  std::vector<Tensor> directions;
  std::vector<Tensor> hessian_products;
};

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases(kNumpyCases.begin(), kNumpyCases.end());
  return cases;
}

std::vector<Number> numbers_of(const Tensor& tensor) {
  return tensor.to(Device::cpu()).astype(DType::kComplex128).to_vector<Number>();
}

// All ranks of a pending sum have a share in it, where that leaves the value exact.
ShardTensor placed(const Tensor& whole, Arrangement side, const DeviceMesh& mesh, bool is_coarse,
                   Random& random) {
  const bool is_column_major = random.chance(25);
  // A complex infinity times 1 is NaN.
  if (!is_coarse) std::ranges::replace(side.placements, Partial(ReduceOp::kProduct), Partial());
  const ShardSpec spec = side.spec(mesh);
  if (!mesh.is_member()) return empty(spec, whole.dtype());
  int64_t others = 1;
  bool is_last = true;
  ReduceOp op = ReduceOp::kSum;
  for (int axis = 0; axis < side.grid.size(); ++axis) {
    if (!side.placements[axis].is_partial()) continue;
    op = side.placements[axis].op();
    others *= side.grid[axis];
    is_last = is_last && mesh.coordinate()[axis] == side.grid[axis] - 1;
  }
  const int share =
      is_coarse && op == ReduceOp::kSum && whole.dtype() != DType::kBool && --others > 0 ? 1 : 0;
  Tensor part = whole.slice(spec.local_box()).clone();
  if (!is_last) {
    part.fill(share != 0 ? share : internal::identity(op, whole.dtype()));
  } else if (share != 0) {
    std::vector<Number> values = numbers_of(part);
    for (Number& value : values) value -= static_cast<double>(others);
    const Tensor rest = from_vector(values, part.shape());
    part = (internal::is_inexact(whole.dtype()) ? rest : rest.astype(DType::kInt64))
               .astype(whole.dtype());
  }
  if (is_column_major && part.ndim() > 1) part = part.transpose(0, -1).clone().transpose(0, -1);
  return from_local(moved_to(mesh.device(), part), spec);
}

double tolerance_of(const Case& test) {
  if (!internal::is_inexact(test.result.dtype())) return 0;
  const int64_t bytes = item_size(internal::real_dtype(test.result.dtype()));
  return bytes == 2 ? 4e-3 : bytes == 4 ? 4e-6 : 1e-13;
}

// Coarse values may cancel, so there the tolerance is relative to the largest.
void expect_close(const ShardTensor& got, const Tensor& expected, double tolerance,
                  bool is_coarse) {
  EXPECT_EQ(got.shape(), expected.shape());
  EXPECT_EQ(got.dtype(), expected.dtype());
  if (got.shape() != expected.shape()) return;
  const no_grad guard;
  const bool is_pending = std::ranges::any_of(got.placements(), &Placement::is_partial);
  const ShardTensor value =
      is_pending ? got.redistribute(internal::replace_partial(got.placements(), Replicate())) : got;
  if (!got.mesh().is_member()) return;
  EXPECT_EQ(value.local().shape(), value.local_box().shape);
  const std::vector<Number> own = numbers_of(value.local());
  const std::vector<Number> wanted = numbers_of(expected.slice(value.local_box()));
  double floor = is_coarse ? 1 : 1e-30;
  for (const Number number : is_coarse ? numbers_of(expected) : std::vector<Number>())
    floor = std::max(floor, std::abs(number));
  const auto is_close = [&](Number a, Number b) {
    if (std::isnan(b.real())) return std::isnan(a.real());
    return a == b ||
           (std::isfinite(b.real()) && std::abs(a - b) <= tolerance * std::max(floor, std::abs(b)));
  };
  if (!std::ranges::equal(own, wanted, is_close)) EXPECT_EQ(own, wanted);
}

constexpr double kDerivativeTolerance = 2e-6;

// Checks the forward derivative, and the Hessian's product with a vector by both of its routes.
void check_higher_derivatives(const Case& test, const std::array<ShardTensor, 3>& inputs,
                              Arrangement side, const std::string& context, Random& random) {
  using List = std::vector<ShardTensor>;
  const auto anywhere = [&](const Tensor& whole) {
    side.place_at_random(random, whole.shape(), /*allows_partial=*/true);
    return placed(whole, side, inputs[0].mesh(), /*is_coarse=*/false, random);
  };
  std::vector<size_t> places;
  List variables;
  List directions;
  for (size_t index = 0; index < test.inputs.size(); ++index) {
    if (!test.directions[index].defined()) continue;
    places.push_back(index);
    variables.push_back(inputs[index]);
    directions.push_back(anywhere(test.directions[index]));
  }
  const ShardTensor targets = anywhere(test.weights);
  const auto function = [&](const List& values) {
    std::array<ShardTensor, 3> all = inputs;
    for (size_t index = 0; index < places.size(); ++index) all[places[index]] = values[index];
    return kOperatorTable.at(test.row).ours(all[0], all[1], all[2]);
  };
  const auto gradients_at = [&](const List& values, bool create_graph) {
    const ShardTensor result = function(values);
    return grad(result, values, {.create_graph = create_graph, .gradient = result - targets});
  };
  const auto expect_products = [&](const List& products) {
    for (size_t index = 0; index < places.size(); ++index)
      expect_close(products[index], test.hessian_products[places[index]], kDerivativeTolerance,
                   true);
  };

  set_context("the tangent of " + context);
  const auto forward = [&] {
    const no_grad guard;
    return jvp(function, variables, directions);
  }();
  expect_close(forward.tangent, test.tangent, kDerivativeTolerance, /*is_coarse=*/true);

  set_context("the gradient of the gradient of " + context);
  const List gradients = gradients_at(variables, /*create_graph=*/true);
  ShardTensor slope = real(sum(conj(gradients[0]) * directions[0]));
  for (size_t index = 1; index < places.size(); ++index)
    slope = slope + real(sum(conj(gradients[index]) * directions[index]));
  expect_products(grad(slope, variables));

  set_context("the tangent of the gradient of " + context);
  const auto gradient_function = [&](const List& values) { return gradients_at(values, false); };
  expect_products(jvp(gradient_function, variables, directions).tangent);
}

void run_case(const Case& test, const std::vector<Arrangement>& sides, const DeviceMesh& mesh,
              Random& random) {
  const OperatorRow& row = kOperatorTable.at(test.row);
  std::array<ShardTensor, 3> inputs;
  std::string context = std::string(row.numpy) + " of " + row.inputs + " as " + test.dtypes;
  for (size_t index = 0; index < sides.size(); ++index) {
    inputs[index] = placed(test.inputs[index], sides[index], mesh, test.is_coarse, random)
                        .set_requires_grad(test.gradients[index].defined());
    context += "\n" + to_string(inputs[index]);
  }
  set_context(context);
  const ShardTensor result = row.ours(inputs[0], inputs[1], inputs[2]);
  expect_close(result, test.result, tolerance_of(test), test.is_coarse);
  if (!result.requires_grad()) {
    for (const Tensor& gradient : test.gradients) {
      if (gradient.defined())
        EXPECT(
            std::ranges::all_of(numbers_of(gradient), [](Number slope) { return slope == 0.0; }));
    }
    return;
  }
  Arrangement side = sides[0];
  side.place_at_random(random, result.shape(), /*allows_partial=*/true);
  result.backward(placed(test.weights, side, mesh, /*is_coarse=*/false, random));
  set_context("the gradient of " + context);
  for (size_t index = 0; index < sides.size(); ++index) {
    if (!test.gradients[index].defined()) continue;
    EXPECT_EQ(inputs[index].grad().spec(), inputs[index].spec());
    expect_close(inputs[index].grad(), test.gradients[index], kDerivativeTolerance,
                 /*is_coarse=*/true);
  }
  check_higher_derivatives(test, inputs, side, context, random);
}

// Gives `side` the `number`-th of all the placements, with uneven and empty pieces. Returns false
// past the last.
bool place_in_turn(Arrangement& side, int number, Random& random) {
  const int ndim = side.shape.size();
  for (Placement& placement : side.placements) {
    const int kind = number % (ndim + 2);
    placement = kind < ndim ? Shard(kind) : kind == ndim ? Replicate() : Partial();
    number /= ndim + 2;
  }
  for (int dim = 0; dim < ndim; ++dim) {
    size_t pieces = 1;
    for (int axis = 0; axis < side.grid.size(); ++axis)
      pieces *= side.placements[axis] == Shard(dim) ? side.grid[axis] : 1;
    side.lengths[dim].assign(pieces, 0);
    for (int64_t index = 0; index < side.shape[dim]; ++index)
      ++side.lengths[dim][random.between(0, static_cast<int>(pieces) - 1)];
  }
  return number == 0;
}

// With `is_exhaustive`, each input of a row's first case takes every placement in turn.
void run_table(const World& world, const Shape& grid, const std::vector<int>& ranks,
               bool is_exhaustive) {
  const Arrangement blank = {grid, ranks, {}, {}, {}};
  const DeviceMesh mesh = blank.mesh(world, backend());
  Random random(grid.size() + 10 * world.size());
  int last_row = -1;
  for (const Case& test : all_cases()) {
    std::vector<Arrangement> sides(test.inputs.size(), blank);
    const auto shuffle = [&] {
      for (size_t index = 0; index < sides.size(); ++index) {
        sides[index].place_at_random(random, test.inputs[index].shape(), /*allows_partial=*/true);
      }
    };
    shuffle();
    run_case(test, sides, mesh, random);
    if (std::exchange(last_row, test.row) == test.row || !is_exhaustive) continue;
    for (Arrangement& side : sides) {
      for (int number = 0; shuffle(), place_in_turn(side, number, random); ++number)
        run_case(test, sides, mesh, random);
    }
  }
  EXPECT_EQ(last_row + 1, static_cast<int>(kOperatorTable.size()));
}

TEST_CASE("operators and gradients match NumPy on random layouts", "[ranks][devices]") {
  on_ranks({1, 2, 3, 6}, [](World& world) {
    if (world.size() == 6)
      return run_table(world, {3, 2}, {4, 1, 0, 5, 2, 3}, /*is_exhaustive=*/false);
    // Of 3 ranks, one stays outside.
    run_table(world, {std::min(world.size(), 2)},
              world.size() == 3   ? std::vector{2, 0}
              : world.size() == 2 ? std::vector{0, 1}
                                  : std::vector{0},
              /*is_exhaustive=*/false);
  });
}

TEST_CASE("operators and gradients match NumPy under every placement", "[sweep]") {
  on_ranks({3}, [](World& world) { run_table(world, {3}, {1, 2, 0}, /*is_exhaustive=*/true); });
  on_ranks({4},
           [](World& world) { run_table(world, {2, 2}, {2, 0, 3, 1}, /*is_exhaustive=*/true); });
}

}  // namespace
}  // namespace shardtensor::test
