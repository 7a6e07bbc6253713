// This file picks the operands of random statements, and fits their shapes and values.

#include <algorithm>
#include <cmath>
#include <complex>

#include "tests/shardtensor/compile/program_builder.h"

namespace shardtensor::test::programs {

int ProgramBuilder::pick_value() {
  const int last = static_cast<int>(values_.size()) - 1;
  const int reach = random_.pick<int>({0, 0, 2, last, last});
  int index = random_.between(std::max(0, last - reach), last);
  while (!values_[index].defined()) --index;
  require(tolerance(index) < kHalfTolerance);
  return index;
}

int ProgramBuilder::pick_dim(int index) {
  require(!shape_of(index).empty());
  return random_.between(0, shape_of(index).size() - 1);
}

std::vector<int> ProgramBuilder::pick_dims(int index) {
  const int certain = pick_dim(index);
  std::vector<int> dims;
  for (int dim = 0; dim < shape_of(index).size(); ++dim) {
    if (dim == certain || random_.chance(30)) dims.push_back(dim);
  }
  return dims;
}

int64_t ProgramBuilder::pick_below(int64_t count) {
  require(count > 0);
  return random_.between(0, static_cast<int>(count) - 1);
}

Argument ProgramBuilder::pick_number() {
  if (random_.chance(35)) return {.number = random_.between(-2, 3)};
  const double number = random_.between(-20, 20) / 10.0;
  if (random_.chance(3)) return {.number = std::complex<double>(number, 0.3)};
  return {.number = number};
}

int ProgramBuilder::fitted(int x, const Shape& shape, bool is_strict) {
  require(!is_strict || shape_of(x).size() >= shape.size());
  while (shape_of(x).size() > shape.size()) x = selected(x, 0);
  const int ndim = shape_of(x).size();
  for (int dim = 0; dim < ndim; ++dim) {
    const int64_t wanted = shape[shape.size() - ndim + dim];
    const int64_t extent = shape_of(x)[dim];
    if (extent == wanted || (extent == 1 && !is_strict)) continue;
    if (extent > wanted) {
      x = narrowed(x, dim, wanted);
    } else {
      require(wanted - extent <= 8 || random_.chance(20));
      std::vector<Sides<int64_t>> widths(ndim);
      widths[dim].before = pick_below(wanted - extent + 1);
      widths[dim].after = wanted - extent - widths[dim].before;
      x = padded(x, widths);
    }
  }
  return x;
}

Argument ProgramBuilder::pick_partner(int x, bool may_be_larger) {
  if (random_.chance(25)) return pick_number();
  int other = pick_value();
  if (other == x) other = pick_value();
  const Shape ours = shape_of(x);
  const Shape theirs = shape_of(other);
  bool broadcasts = may_be_larger;
  for (int back = 1; back <= std::min(ours.size(), theirs.size()); ++back) {
    const int64_t a = ours[ours.size() - back];
    const int64_t b = theirs[theirs.size() - back];
    broadcasts = broadcasts && (a == b || a == 1 || b == 1);
  }
  return {broadcasts ? other : fitted(other, ours)};
}

int ProgramBuilder::scaled(int x, double factor) {
  return emit("$ * $", {{x}, {.number = factor}}, [](In in) { return multiply(in[0], in[1]); });
}

int ProgramBuilder::bounded(int x) {
  const double largest = magnitude(x);
  require(largest < 1e30);
  return largest <= kLargestOperand ? x : scaled(x, std::ldexp(1.0, -std::ilogb(largest)));
}

int ProgramBuilder::moved_into(Domain domain, int x) {
  if (domain == kPositive) {
    return emit("$ * $ + 1.25", {{x}, {x}}, [](In in) { return multiply(in[0], in[1]) + 1.25; });
  }
  if (domain != kInsideUnit) return x;
  return emit("0.6 * sin($)", {{x}}, [](In in) { return 0.6 * sin(tensor_at(in)); });
}

bool ProgramBuilder::needs_care(const std::vector<Argument>& arguments) const {
  return options_.is_differentiable || std::ranges::any_of(arguments, [&](const Argument& each) {
           return tolerance(each.index) > 0;
         });
}

std::vector<Argument> ProgramBuilder::prepared(std::vector<Argument> arguments,
                                               const std::vector<Domain>& domains) {
  const bool is_careful = needs_care(arguments);
  const bool has_kinks = std::ranges::count(domains, kExactBits) > 0;
  for (size_t position = 0; position < arguments.size(); ++position) {
    Argument& argument = arguments[position];
    const Domain domain = domains[position];
    const DType dtype = argument.index < 0 ? argument.number.dtype() : dtype_at(argument.index);
    require(!is_careful || domain == kAnyComplex || !is_complex(dtype));
    require(!has_kinks || tolerance(argument.index) == 0);
    if (argument.index < 0) {
      if (is_careful && domain == kPositive) argument.number = random_.between(5, 30) / 10.0;
    } else if (is_careful) {
      argument.index = moved_into(domain, bounded(argument.index));
    } else if (is_inexact(dtype) && random_.chance(70)) {
      // Otherwise most long programs would compute nothing but NaN.
      argument.index = moved_into(domain, argument.index);
    }
  }
  return arguments;
}

}  // namespace shardtensor::test::programs
