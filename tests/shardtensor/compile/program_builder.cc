#include "tests/shardtensor/compile/program_builder.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>

namespace shardtensor::test::programs {

namespace {

double tolerance_of(DType dtype) {
  if (!is_inexact(dtype)) return 0;
  if (is_half(dtype)) return kHalfTolerance;
  return internal::real_dtype(dtype) == DType::kFloat32 ? 5e-4 : 1e-10;
}

}  // namespace

std::vector<Operand> operands_of(const std::vector<Argument>& arguments,
                                 const std::vector<ShardTensor>& values) {
  std::vector<Operand> operands;
  operands.reserve(arguments.size());
  for (const Argument& argument : arguments)
    operands.push_back(argument.index < 0 ? Operand(argument.number) : values[argument.index]);
  return operands;
}

std::optional<RandomProgram> ProgramBuilder::build() {
  add_inputs();
  const int length = random_.between(2, options_.elements > 0 ? 14 : 28);
  while (std::ssize(program_.statements) < length) {
    try {
      add_statements();
    } catch (const Rejected&) {
      continue;
    }
  }
  choose_outputs();
  if (options_.is_differentiable && !has_gradient()) return std::nullopt;
  return program_;
}

DType ProgramBuilder::random_dtype() {
  if (random_.chance(75)) return main_dtype_;
  if (!options_.is_differentiable) return random_.pick(all_dtypes());
  if (is_double_only_) return random_.pick<DType>({DType::kFloat64, DType::kComplex128});
  return random_.pick<DType>(
      {DType::kFloat32, DType::kFloat64, DType::kComplex64, DType::kComplex128});
}

Shape ProgramBuilder::random_shape() {
  const bool is_large = options_.elements > 0;
  const int ndim =
      is_large ? random_.between(1, 3) : random_.pick<int>({0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4});
  Shape shape;
  for (int dim = 0; dim < ndim; ++dim)
    shape.push_back(random_.chance(8) ? 1 : random_.between(2, ndim > 2 ? 6 : 14));
  if (ndim == 0) return shape;
  if (is_large) {
    if (ndim > 1) shape[ndim - 1] = random_.between(30, 1500);
    shape[0] = 1;
    shape[0] = options_.elements / shape.numel() + random_.between(1, 9);
  } else if (random_.chance(45)) {
    shape[ndim - 1] = random_.between(30, random_.chance(50) ? 150 : 1500);
    for (int dim = 0; dim < ndim - 1 && shape.numel() > 6000; ++dim)
      shape[dim] = std::min<int64_t>(shape[dim], 2);
  } else if (random_.chance(4)) {
    shape[random_.between(0, ndim - 1)] = 0;
  }
  return shape;
}

Tensor ProgramBuilder::random_values(const Shape& shape, DType dtype, bool has_special_values) {
  using Limits = std::numeric_limits<double>;
  const std::vector<double> specials = {
      0.0, -0.0, 1, -1, 0.5, 1e-40, 1e-310, 3e38, -1e300, HUGE_VAL, -HUGE_VAL, Limits::quiet_NaN()};
  const auto draw = [&]() -> double {
    if (has_special_values && random_.chance(8)) return random_.pick(specials);
    if (dtype == DType::kBool) return random_.between(0, 1);
    if (!is_inexact(dtype)) return random_.between(-20, 100);
    return random_.between(-2000000, 2000000) / 1000003.0;
  };
  std::vector<std::complex<double>> values(shape.numel());
  for (std::complex<double>& value : values) value = {draw(), is_complex(dtype) ? draw() : 0};
  return from_vector(values, shape).astype(dtype);
}

void ProgramBuilder::add_inputs() {
  main_dtype_ = random_.chance(50) ? DType::kFloat32 : DType::kFloat64;
  is_double_only_ = main_dtype_ == DType::kFloat64 && random_.chance(80);
  if (random_.chance(25)) {
    main_dtype_ = options_.is_differentiable ? promote_types(main_dtype_, DType::kComplex64)
                                             : random_.pick(all_dtypes());
  }
  const Shape full_shape = random_shape();
  most_elements_ = std::max<int64_t>(3 * full_shape.numel(), 500);
  const bool has_special_values = !options_.is_differentiable && random_.chance(20);
  for (int index = 0, count = random_.between(1, 4); index < count; ++index) {
    Shape shape;
    const bool broadcasts = index > 0 && random_.chance(25);
    for (int dim = broadcasts ? random_.between(0, full_shape.size()) : 0; dim < full_shape.size();
         ++dim)
      shape.push_back(broadcasts && random_.chance(40) ? 1 : full_shape[dim]);
    const Tensor values = random_values(shape, random_dtype(), has_special_values);
    const bool needs_gradient = options_.is_differentiable && (index == 0 || random_.chance(75));
    program_.inputs.push_back({values, needs_gradient});
    const ShardTensor leaf = from_local(values.clone(), ShardSpec(mesh_, shape, {Replicate()}));
    if (needs_gradient) leaves_.push_back(leaf.set_requires_grad());
    add_value(clone(leaf), index, 0);
  }
}

void ProgramBuilder::choose_outputs() {
  for (int index = 0; index < std::ssize(values_); ++index) {
    if (!values_[index].defined()) continue;
    const bool is_input = index < std::ssize(program_.inputs);
    const bool is_last = index + 1 == std::ssize(values_);
    if (is_input || is_last || random_.chance(is_used_[index] ? 8 : 85))
      program_.outputs.push_back({index, tolerance(index), std::max(1.0, magnitude(index))});
  }
}

bool ProgramBuilder::has_gradient() const {
  ShardTensor loss = sum(real(leaves_[0]));
  try {
    for (const RandomProgram::Output& output : program_.outputs)
      loss = loss + real(sum(values_[output.index]));
    grad(loss, leaves_);
  } catch (const Error&) {
    return false;
  }
  return true;
}

Shape ProgramBuilder::shape_of(int index) const { return values_[index].shape(); }

DType ProgramBuilder::dtype_at(int index) const { return values_[index].dtype(); }

double ProgramBuilder::tolerance(int index) const {
  return index < 0 ? 0 : tolerances_[owners_[index]];
}

double ProgramBuilder::magnitude(int index) const {
  if (shape_of(index).numel() == 0) return 0;
  const DType wide = is_complex(dtype_at(index)) ? DType::kComplex128 : DType::kFloat64;
  return max(abs(astype(values_[index].detach(), wide))).item<double>();
}

void ProgramBuilder::add_value(const ShardTensor& value, int owner, double allowed_error) {
  values_.push_back(value);
  owners_.push_back(owner);
  tolerances_.push_back(allowed_error);
  is_used_.push_back(false);
  if (!value.defined()) return;
  program_.derivative_tolerance =
      std::max(program_.derivative_tolerance, tolerance_of(value.dtype()));
}

int ProgramBuilder::emit(std::string text, const std::vector<Argument>& arguments, const Run& run,
                         Effect effect) {
  const Generator generator = Generator::of(mesh_.world());
  const RandomState before = generator.state();
  ShardTensor result;
  try {
    result = run(operands_of(arguments, values_));
  } catch (const Error&) {
    result = {};
  }
  if (!result.defined() || (effect != Effect::kWrite && !is_acceptable(result))) {
    generator.set_state(before);
    throw Rejected();
  }

  double allowed_error = 0;
  for (const Argument& argument : arguments) {
    allowed_error = std::max(allowed_error, tolerance(argument.index));
    if (argument.index >= 0) is_used_[argument.index] = true;
    text.replace(text.find('$'), 1,
                 argument.index < 0 ? to_string(argument.number) : name_of(argument.index));
  }
  if (allowed_error > 0 || effect == Effect::kSum)
    allowed_error = std::max(allowed_error, tolerance_of(result.dtype()));

  const int index = static_cast<int>(values_.size());
  if (effect == Effect::kWrite) {
    tolerances_[owners_[arguments[0].index]] = allowed_error;
    add_value({}, index, 0);
    const auto write = [run](In in) {
      run(in);
      return ShardTensor();
    };
    program_.statements.push_back({text, arguments, write});
    return index;
  }
  add_value(result, effect == Effect::kView ? owners_[arguments[0].index] : index, allowed_error);
  program_.statements.push_back({name_of(index) + " = " + text + "  // " +
                                     to_string(result.dtype()) + " " + to_string(result.shape()),
                                 arguments, run, allowed_error == 0});
  return index;
}

bool ProgramBuilder::is_acceptable(const ShardTensor& result) const {
  return result.ndim() <= 4 && result.shape().numel() <= most_elements_ &&
         !(options_.is_differentiable && is_half(result.dtype()));
}

void ProgramBuilder::add_statements() {
  using Adder = void (ProgramBuilder::*)(int);
  static const std::vector<std::pair<int, Adder>> kWeighted = {
      {22, &ProgramBuilder::add_arithmetic},   {16, &ProgramBuilder::add_unary},
      {9, &ProgramBuilder::add_other_binary},  {5, &ProgramBuilder::add_choice},
      {3, &ProgramBuilder::add_cast},          {5, &ProgramBuilder::add_source},
      {14, &ProgramBuilder::add_shift},        {7, &ProgramBuilder::add_stencil},
      {5, &ProgramBuilder::add_rearrangement}, {5, &ProgramBuilder::add_join},
      {9, &ProgramBuilder::add_write},         {8, &ProgramBuilder::add_reduction},
      {2, &ProgramBuilder::add_unfusable}};
  int total = 0;
  for (const auto& entry : kWeighted) total += entry.first;
  int64_t ticket = pick_below(total);
  for (const auto& [weight, adder] : kWeighted) {
    ticket -= weight;
    if (ticket < 0) return (this->*adder)(pick_value());
  }
}

}  // namespace shardtensor::test::programs
