// The builder tries each statement on a mesh of one rank as it draws it. So it learns the shapes,
// dtypes and values, and drops the statements that the library refuses.
//
// A sum may round differently when it is fused. Whatever follows it, and all of a differentiable
// program, is kept well conditioned: operands are scaled down, moved away from singularities, and
// reach a kink or a jump only if their bits are certain.

#include "tests/shardtensor/compile/random_program.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <optional>

namespace shardtensor::test {
namespace {

using Argument = RandomProgram::Argument;
using In = const std::vector<Operand>&;
using Run = std::function<ShardTensor(In)>;
using internal::is_complex;
using internal::is_half;
using internal::is_inexact;
using std::to_string;

/// This says on which operands a function is well conditioned.
enum Domain : uint8_t {
  kAnyComplex,
  kAnyReal,
  kPositive,
  kInsideUnit,
  kExactBits,  ///< The function has kinks or jumps.
};

struct Unary {
  const char* name;
  ShardTensor (*fn)(const ShardTensor&, const ShardTensor&);
  Domain domain;
};

struct Binary {
  const char* name;
  ShardTensor (*fn)(const Operand&, const Operand&, const ShardTensor&);
  Domain first;
  Domain second;
};

// clang-format off
#define NAMED(function) #function, function
const std::vector<Unary> kUnaries = {
    {NAMED(negative), kAnyComplex}, {NAMED(exp), kAnyComplex}, {NAMED(sin), kAnyComplex},
    {NAMED(cos), kAnyComplex}, {NAMED(sinh), kAnyComplex}, {NAMED(cosh), kAnyComplex},
    {NAMED(real), kAnyComplex}, {NAMED(imag), kAnyComplex}, {NAMED(conj), kAnyComplex},
    {NAMED(expm1), kAnyComplex}, {NAMED(tanh), kAnyReal}, {NAMED(atan), kAnyReal},
    {NAMED(asinh), kAnyReal}, {NAMED(sigmoid), kAnyReal}, {NAMED(erf), kAnyReal},
    {NAMED(gelu), kAnyReal}, {NAMED(silu), kAnyReal}, {NAMED(softplus), kAnyReal},
    {NAMED(sqrt), kPositive}, {NAMED(log), kPositive}, {NAMED(log1p), kPositive},
    {NAMED(log2), kPositive}, {NAMED(log10), kPositive}, {NAMED(acosh), kPositive},
    {NAMED(tan), kInsideUnit}, {NAMED(asin), kInsideUnit}, {NAMED(acos), kInsideUnit},
    {NAMED(atanh), kInsideUnit}, {NAMED(abs), kExactBits}, {NAMED(relu), kExactBits},
    {NAMED(sign), kExactBits}, {NAMED(floor), kExactBits}, {NAMED(ceil), kExactBits},
    {NAMED(trunc), kExactBits}, {NAMED(round), kExactBits}, {NAMED(angle), kPositive},
    {NAMED(isfinite), kExactBits}, {NAMED(isnan), kExactBits}, {NAMED(logical_not), kExactBits},
    {NAMED(invert), kExactBits}};
const std::vector<Binary> kArithmetic = {
    {NAMED(add), kAnyComplex, kAnyComplex}, {NAMED(subtract), kAnyComplex, kAnyComplex},
    {NAMED(multiply), kAnyComplex, kAnyComplex}};
const std::vector<Binary> kComparisons = {
    {NAMED(less), kExactBits, kExactBits}, {NAMED(less_equal), kExactBits, kExactBits},
    {NAMED(greater), kExactBits, kExactBits}, {NAMED(greater_equal), kExactBits, kExactBits},
    {NAMED(equal), kExactBits, kExactBits}, {NAMED(not_equal), kExactBits, kExactBits}};
const std::vector<Binary> kOtherBinaries = {
    {NAMED(divide), kAnyComplex, kPositive}, {NAMED(divide), kAnyComplex, kPositive},
    {NAMED(pow), kPositive, kAnyReal}, {NAMED(atan2), kAnyReal, kPositive},
    {NAMED(hypot), kAnyReal, kPositive}, {NAMED(complex), kAnyReal, kAnyReal},
    {NAMED(minimum), kExactBits, kExactBits}, {NAMED(maximum), kExactBits, kExactBits},
    {NAMED(floor_divide), kExactBits, kPositive}, {NAMED(remainder), kExactBits, kPositive},
    {NAMED(logical_and), kExactBits, kExactBits}, {NAMED(logical_or), kExactBits, kExactBits},
    {NAMED(logical_xor), kExactBits, kExactBits}};
const std::vector<Binary> kBitwise = {
    {NAMED(bitwise_and), kExactBits, kExactBits}, {NAMED(bitwise_or), kExactBits, kExactBits},
    {NAMED(bitwise_xor), kExactBits, kExactBits}};
#undef NAMED
// clang-format on

constexpr double kLargestOperand = 4;
constexpr double kHalfTolerance = 2e-2;

/// The builder throws this to give up on the statement that it is drawing.
struct Rejected {};

void require(bool holds) {
  if (!holds) throw Rejected();
}

double tolerance_of(DType dtype) {
  if (!is_inexact(dtype)) return 0;
  if (is_half(dtype)) return kHalfTolerance;
  return internal::real_dtype(dtype) == DType::kFloat32 ? 5e-4 : 1e-10;
}

std::string name_of(int index) { return "t" + to_string(index); }

std::string text_of(const std::vector<int>& dims) { return to_string(Shape(dims)); }

const ShardTensor& tensor_at(In in, int position = 0) { return *in[position].sharded(); }

std::vector<Operand> operands_of(const std::vector<Argument>& arguments,
                                 const std::vector<ShardTensor>& values) {
  std::vector<Operand> operands;
  operands.reserve(arguments.size());
  for (const Argument& argument : arguments)
    operands.push_back(argument.index < 0 ? Operand(argument.number) : values[argument.index]);
  return operands;
}

class ProgramBuilder {
 public:
  ProgramBuilder(Random& random, uint64_t draw_seed, const ProgramOptions& options)
      : random_(random), options_(options), mesh_(World::alone(), {1}) {
    manual_seed(mesh_.world(), draw_seed);
  }

  /// Returns nothing if the program overwrites a tensor that its gradient needs.
  std::optional<RandomProgram> build() {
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

 private:
  enum class Effect : uint8_t { kCopy, kView, kWrite, kSum };

  // Inputs and outputs.

  DType random_dtype() {
    if (random_.chance(75)) return main_dtype_;
    if (!options_.is_differentiable) return random_.pick(all_dtypes());
    if (is_double_only_) return random_.pick<DType>({DType::kFloat64, DType::kComplex128});
    return random_.pick<DType>(
        {DType::kFloat32, DType::kFloat64, DType::kComplex64, DType::kComplex128});
  }

  Shape random_shape() {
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

  Tensor random_values(const Shape& shape, DType dtype, bool has_special_values) {
    using Limits = std::numeric_limits<double>;
    const std::vector<double> specials = {0.0,    -0.0,     1,         -1,
                                          0.5,    1e-40,    1e-310,    3e38,
                                          -1e300, HUGE_VAL, -HUGE_VAL, Limits::quiet_NaN()};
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

  void add_inputs() {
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
      for (int dim = broadcasts ? random_.between(0, full_shape.size()) : 0;
           dim < full_shape.size(); ++dim)
        shape.push_back(broadcasts && random_.chance(40) ? 1 : full_shape[dim]);
      const Tensor values = random_values(shape, random_dtype(), has_special_values);
      const bool needs_gradient = options_.is_differentiable && (index == 0 || random_.chance(75));
      program_.inputs.push_back({values, needs_gradient});
      const ShardTensor leaf = from_local(values.clone(), ShardSpec(mesh_, shape, {Replicate()}));
      if (needs_gradient) leaves_.push_back(leaf.set_requires_grad());
      add_value(clone(leaf), index, 0);
    }
  }

  void choose_outputs() {
    for (int index = 0; index < std::ssize(values_); ++index) {
      if (!values_[index].defined()) continue;
      const bool is_input = index < std::ssize(program_.inputs);
      const bool is_last = index + 1 == std::ssize(values_);
      if (is_input || is_last || random_.chance(is_used_[index] ? 8 : 85))
        program_.outputs.push_back({index, tolerance(index), std::max(1.0, magnitude(index))});
    }
  }

  bool has_gradient() const {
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

  // What is known about the values.

  Shape shape_of(int index) const { return values_[index].shape(); }
  DType dtype_at(int index) const { return values_[index].dtype(); }
  double tolerance(int index) const { return index < 0 ? 0 : tolerances_[owners_[index]]; }

  /// Returns the largest absolute value, which is NaN if any element is.
  double magnitude(int index) const {
    if (shape_of(index).numel() == 0) return 0;
    const DType wide = is_complex(dtype_at(index)) ? DType::kComplex128 : DType::kFloat64;
    return max(abs(astype(values_[index].detach(), wide))).item<double>();
  }

  void add_value(const ShardTensor& value, int owner, double allowed_error) {
    values_.push_back(value);
    owners_.push_back(owner);
    tolerances_.push_back(allowed_error);
    is_used_.push_back(false);
    if (!value.defined()) return;
    program_.derivative_tolerance =
        std::max(program_.derivative_tolerance, tolerance_of(value.dtype()));
  }

  /// Runs a statement, adds it to the program and returns the index of its value. In `text`, each
  /// `$` stands for the next argument. A write has its target as the first argument.
  int emit(std::string text, const std::vector<Argument>& arguments, const Run& run,
           Effect effect = Effect::kCopy) {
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

  bool is_acceptable(const ShardTensor& result) const {
    return result.ndim() <= 4 && result.shape().numel() <= most_elements_ &&
           !(options_.is_differentiable && is_half(result.dtype()));
  }

  // Operands.

  /// Picks a value, and most often a recent one, so that chains grow long.
  int pick_value() {
    const int last = static_cast<int>(values_.size()) - 1;
    const int reach = random_.pick<int>({0, 0, 2, last, last});
    int index = random_.between(std::max(0, last - reach), last);
    while (!values_[index].defined()) --index;
    require(tolerance(index) < kHalfTolerance);
    return index;
  }

  int pick_dim(int index) {
    require(!shape_of(index).empty());
    return random_.between(0, shape_of(index).size() - 1);
  }

  std::vector<int> pick_dims(int index) {
    const int certain = pick_dim(index);
    std::vector<int> dims;
    for (int dim = 0; dim < shape_of(index).size(); ++dim) {
      if (dim == certain || random_.chance(30)) dims.push_back(dim);
    }
    return dims;
  }

  int64_t pick_below(int64_t count) {
    require(count > 0);
    return random_.between(0, static_cast<int>(count) - 1);
  }

  Argument pick_number() {
    if (random_.chance(35)) return {.number = random_.between(-2, 3)};
    const double number = random_.between(-20, 20) / 10.0;
    if (random_.chance(3)) return {.number = std::complex<double>(number, 0.3)};
    return {.number = number};
  }

  int sliced(int x, int dim, int64_t start, int64_t stop, int64_t step = 1) {
    return emit(
        "slice($, " + to_string(dim) + ", " + to_string(start) + ", " + to_string(stop) + ", " +
            to_string(step) + ")",
        {{x}}, [=](In in) { return slice(tensor_at(in), dim, start, stop, step); }, Effect::kView);
  }

  /// Returns a slice with this extent along `dim`, at a random offset and with a random step.
  int narrowed(int x, int dim, int64_t extent) {
    const int64_t available = shape_of(x)[dim];
    if (extent == 0) return sliced(x, dim, available / 2, available / 2);
    int64_t step = random_.between(1, 3);
    while (step > 1 && (extent - 1) * step >= available) --step;
    const int64_t span = (extent - 1) * step + 1;
    const int64_t start = pick_below(available - span + 1);
    return sliced(x, dim, start, start + span, step);
  }

  int padded(int x, const std::vector<Sides<int64_t>>& widths) {
    const int constant = random_.between(0, 1);
    const auto named = random_.pick<std::pair<std::string, Edge>>(
        {{"Constant(" + to_string(constant) + ")", Constant(constant)},
         {"Periodic()", Periodic()},
         {"Reflect()", Reflect()},
         {"ReplicateEdge()", ReplicateEdge()}});
    std::string text;
    for (const Sides<int64_t>& width : widths)
      text += "{" + to_string(width.before) + ", " + to_string(width.after) + "}";
    return emit("pad($, {" + text + "}, " + named.first + ")", {{x}},
                [widths, edge = named.second](In in) { return pad(tensor_at(in), widths, edge); });
  }

  int selected(int x, int dim) {
    const int64_t row = pick_below(shape_of(x)[dim]);
    return emit("select($, " + to_string(dim) + ", " + to_string(row) + ")", {{x}},
                [=](In in) { return select(tensor_at(in), dim, row); });
  }

  /// Slices and pads `x` until it broadcasts to `shape` or, if `is_strict`, has that shape.
  int fitted(int x, const Shape& shape, bool is_strict = false) {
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

  /// Picks a number, or a value that broadcasts with `x`. It may make the result larger than `x`.
  Argument pick_partner(int x, bool may_be_larger = true) {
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

  int scaled(int x, double factor) {
    return emit("$ * $", {{x}, {.number = factor}}, [](In in) { return multiply(in[0], in[1]); });
  }

  /// Returns `x`, scaled down if it is large. Its elements have to be finite.
  int bounded(int x) {
    const double largest = magnitude(x);
    require(largest < 1e30);
    return largest <= kLargestOperand ? x : scaled(x, std::ldexp(1.0, -std::ilogb(largest)));
  }

  int moved_into(Domain domain, int x) {
    if (domain == kPositive) {
      return emit("$ * $ + 1.25", {{x}, {x}}, [](In in) { return multiply(in[0], in[1]) + 1.25; });
    }
    if (domain != kInsideUnit) return x;
    return emit("0.6 * sin($)", {{x}}, [](In in) { return 0.6 * sin(tensor_at(in)); });
  }

  bool needs_care(const std::vector<Argument>& arguments) const {
    return options_.is_differentiable || std::ranges::any_of(arguments, [&](const Argument& each) {
             return tolerance(each.index) > 0;
           });
  }

  /// Makes the arguments fit for a function with these domains.
  std::vector<Argument> prepared(std::vector<Argument> arguments,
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

  // Statements.

  void add_statements() {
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

  int applied(const Binary& binary, const Argument& a, const Argument& b) {
    return emit(std::string(binary.name) + "($, $)",
                prepared({a, b}, {binary.first, binary.second}),
                [fn = binary.fn](In in) { return fn(in[0], in[1], {}); });
  }

  int combined(const std::vector<Binary>& choices, int x) {
    const Binary binary = random_.pick(choices);
    const Argument other = pick_partner(x);
    return random_.chance(60) ? applied(binary, {x}, other) : applied(binary, other, {x});
  }

  void add_arithmetic(int x) {
    combined(!is_inexact(dtype_at(x)) && random_.chance(60) ? kBitwise : kArithmetic, x);
  }

  void add_other_binary(int x) {
    if (random_.chance(15)) {
      // Small powers have paths of their own.
      const int exponent = random_.between(0, 4);
      emit("pow($, $)", prepared({{x}, {.number = exponent}}, {kAnyReal, kAnyReal}),
           [](In in) { return pow(in[0], in[1]); });
    } else {
      combined(random_.chance(15) ? kComparisons : kOtherBinaries, x);
    }
  }

  void add_unary(int x) {
    const Unary unary = random_.pick(kUnaries);
    emit(std::string(unary.name) + "($)", prepared({{x}}, {unary.domain}),
         [fn = unary.fn](In in) { return fn(tensor_at(in), {}); });
  }

  void add_choice(int x) {
    if (random_.chance(25)) {
      emit("clip($, $, $)",
           prepared({{x}, pick_partner(x), pick_partner(x)}, {kExactBits, kExactBits, kExactBits}),
           [](In in) { return clip(in[0], in[1], in[2]); });
      return;
    }
    const int mask = dtype_at(x) == DType::kBool ? x : combined(kComparisons, x);
    emit("where($, $, $)",
         prepared({{mask}, pick_partner(mask), pick_partner(mask)},
                  {kAnyComplex, kAnyComplex, kAnyComplex}),
         [](In in) { return where(in[0], in[1], in[2]); });
  }

  void add_cast(int x) {
    DType dtype = random_dtype();
    for (int tries = 0; tries < 6 && dtype == dtype_at(x); ++tries) dtype = random_dtype();
    require(tolerance(x) == 0 || is_inexact(dtype));
    emit("astype($, " + to_string(dtype) + ")", prepared({{x}}, {kAnyComplex}),
         [=](In in) { return astype(tensor_at(in), dtype); });
  }

  /// Adds a random draw or a constant under the spec of `x`, and mostly uses it at once.
  void add_source(int x) {
    const DType dtype = random_dtype();
    const int kind = random_.between(0, 5);
    if (kind == 5) {
      emit("dropout($, 0.3)", prepared({{x}}, {kAnyComplex}),
           [](In in) { return dropout(tensor_at(in), 0.3); });
      return;
    }
    // The result would count as rounded if `x` did, and integers never do.
    require(tolerance(x) == 0 || is_inexact(dtype));
    const std::vector<std::string> names = {"uniform(", "normal(", "randint(0, 3, ", "zeros(",
                                            "full(1, "};
    const int source =
        emit(names[kind] + "spec of $, " + to_string(dtype) + ")", {{x}}, [=](In in) {
          const ShardSpec spec = spec_without_partial(tensor_at(in));
          if (kind == 0) return uniform(spec, {.low = -1, .high = 2, .dtype = dtype});
          if (kind == 1) return normal(spec, {.mean = 0.1, .stddev = 0.5, .dtype = dtype});
          if (kind == 2) return randint(spec, 0, 3, {.dtype = dtype});
          return kind == 3 ? zeros(spec, dtype) : full(spec, 1, dtype);
        });
    if (random_.chance(60)) applied(random_.pick(kArithmetic), {x}, {source});
  }

  int rolled(int x, const std::vector<int>& dims) {
    Shape shifts;
    for (const int dim : dims) {
      const int reach = random_.chance(80) ? 2 : static_cast<int>(2 * shape_of(x)[dim]);
      shifts.push_back(random_.between(-reach, reach));
    }
    return emit("roll($, " + to_string(shifts) + ", " + text_of(dims) + ")", {{x}},
                [=](In in) { return roll(tensor_at(in), shifts, dims); });
  }

  std::vector<Sides<int64_t>> pick_widths(int x) {
    std::vector<Sides<int64_t>> widths(shape_of(x).size());
    const int most = random_.chance(85) ? 2 : 11;
    for (const int dim : pick_dims(x)) widths[dim] = {pick_below(most + 1), pick_below(most + 1)};
    return widths;
  }

  /// Returns a slice that lacks a few elements along one dimension, or a half or more of them.
  int random_slice(int x) {
    const int dim = pick_dim(x);
    const int64_t extent = shape_of(x)[dim];
    if (random_.chance(3)) return narrowed(x, dim, 0);
    require(extent > 0);
    const int64_t kept =
        random_.chance(60) ? extent - random_.between(1, 3) : extent / random_.between(2, 3);
    return narrowed(x, dim, std::max<int64_t>(kept, 1));
  }

  int flipped(int x) {
    const std::vector<int> dims = pick_dims(x);
    return emit("flip($, " + text_of(dims) + ")", {{x}},
                [=](In in) { return flip(tensor_at(in), dims); });
  }

  void add_shift(int x) {
    const int kind = random_.between(0, 19);
    if (kind < 7) {
      rolled(x, pick_dims(x));
    } else if (kind < 12) {
      random_slice(x);
    } else if (kind < 16) {
      padded(x, pick_widths(x));
    } else if (kind < 19) {
      flipped(x);
    } else {
      const int shift = random_.between(-5, 5);
      emit("roll($, " + to_string(shift) + ")", {{x}},
           [=](In in) { return roll(tensor_at(in), shift); });
    }
  }

  /// Combines two shifts of one value, as a difference on a grid does.
  void add_stencil(int x) {
    const Shape shape = shape_of(x);
    const int dim = pick_dim(x);
    const int kind = random_.between(0, 2);
    const int source = kind == 2 ? padded(x, pick_widths(x)) : x;
    const auto neighbor = [&] {
      if (kind == 0) return rolled(x, {pick_dim(x)});
      if (kind == 2) return fitted(source, shape, /*is_strict=*/true);
      require(shape[dim] > 1);
      return narrowed(x, dim, shape[dim] - 1);
    };
    const int first = neighbor();
    const int second = neighbor();
    applied(random_.pick(kArithmetic), {first}, {second});
  }

  void add_rearrangement(int x) {
    const int kind = random_.between(0, 6);
    const int dim = kind < 5 ? pick_dim(x) : random_.between(0, shape_of(x).size());
    const std::string at = ", " + to_string(dim);
    if (kind < 2) {
      const int other = pick_dim(x);
      emit(
          "transpose($" + at + ", " + to_string(other) + ")", {{x}},
          [=](In in) { return transpose(tensor_at(in), dim, other); }, Effect::kView);
    } else if (kind == 2) {
      selected(x, dim);
    } else if (kind == 3) {
      const int64_t cut = pick_below(shape_of(x)[dim]);
      const int part = cut == 0 ? 1 : random_.between(0, 1);
      emit("split($, {" + to_string(cut) + "}" + at + ")[" + to_string(part) + "]", {{x}},
           [=](In in) { return split(tensor_at(in), {cut}, dim)[part]; });
    } else if (kind == 4) {
      emit("squeeze($)", {{x}}, [](In in) { return squeeze(tensor_at(in)); }, Effect::kView);
    } else {
      const int wider = emit(
          "unsqueeze($" + at + ")", {{x}}, [=](In in) { return unsqueeze(tensor_at(in), dim); },
          Effect::kView);
      if (kind == 5) return;
      Shape shape = shape_of(wider);
      shape[dim] = random_.between(2, 3);
      emit("broadcast_to($, " + to_string(shape) + ")", {{wider}},
           [=](In in) { return broadcast_to(tensor_at(in), shape); });
    }
  }

  void add_join(int x) {
    Shape shape = shape_of(x);
    const bool is_stack = random_.chance(25);
    const int dim = is_stack ? random_.between(0, shape.size()) : pick_dim(x);
    std::vector<Argument> parts;
    if (!is_stack && random_.chance(50)) {
      // These are the two pieces of a roll, or of an edge that is set apart.
      const int64_t cut = pick_below(shape[dim]);
      const int other = random_.chance(60) ? x : fitted(pick_value(), shape, /*is_strict=*/true);
      parts = {{sliced(x, dim, cut, shape[dim])}, {sliced(other, dim, 0, cut)}};
    } else {
      parts = {{x}};
      for (int more = random_.between(1, 2); more > 0; --more) {
        if (!is_stack) shape[dim] = pick_below(shape_of(x)[dim]) + 1;
        parts.push_back({fitted(pick_value(), shape, /*is_strict=*/true)});
      }
    }
    emit(std::string(is_stack ? "stack" : "concatenate") +
             (parts.size() == 2 ? "({$, $}, " : "({$, $, $}, ") + to_string(dim) + ")",
         prepared(parts, std::vector(parts.size(), kAnyComplex)),
         [=](In in) { return is_stack ? stack(in, dim) : concatenate(in, dim); });
  }

  void add_write(int x) {
    if (random_.chance(25)) {
      x = static_cast<int>(pick_below(std::ssize(program_.inputs)));
    } else if (random_.chance(options_.is_differentiable ? 50 : 15)) {
      x = emit("clone($)", {{x}}, [](In in) { return clone(tensor_at(in)); });
    }
    int target = x;
    for (int cuts = random_.pick<int>({0, 0, 1, 1, 1, 2}); cuts > 0; --cuts)
      target = random_slice(target);

    Argument source;
    if (random_.chance(35)) {
      // The source overlaps the target, or is computed from a tensor that does.
      const int kind = random_.between(0, 3);
      const int whole = kind == 0 ? rolled(x, pick_dims(x)) : kind == 1 ? scaled(x, 0.7) : x;
      source = {fitted(whole, shape_of(target))};
    } else {
      source = pick_partner(target, /*may_be_larger=*/false);
    }
    if (needs_care({{target}, source})) {
      require(magnitude(x) <= 4 * kLargestOperand && tolerance(x) < kHalfTolerance);
      if (source.index >= 0) source.index = bounded(source.index);
    }

    const int kind = random_.between(0, 9);
    const std::vector<Argument> arguments = {{target}, source};
    if (kind < 4) {
      emit(
          "assign($, $)", arguments, [](In in) { return assign(tensor_at(in), in[1]); },
          Effect::kWrite);
    } else if (kind < 8) {
      emit("$ += $", arguments, [](In in) { return tensor_at(in) += in[1]; }, Effect::kWrite);
    } else if (kind == 8 || source.index < 0) {
      emit("$ *= $", arguments, [](In in) { return tensor_at(in) *= in[1]; }, Effect::kWrite);
    } else {
      emit(
          "out = $: sin($, out)", arguments,
          [](In in) { return sin(tensor_at(in, 1), tensor_at(in)); }, Effect::kWrite);
    }
  }

  /// Integers add up exactly, whatever their size.
  int summand(int x) { return is_inexact(dtype_at(x)) ? bounded(x) : x; }

  void add_reduction(int x) {
    const bool is_whole = shape_of(x).empty() || random_.chance(45);
    const std::vector<int> listed = is_whole ? std::vector<int>() : pick_dims(x);
    const Dims dims = is_whole ? Dims() : Dims(listed);
    const bool keeps = random_.chance(40);
    const std::string rest =
        (is_whole ? "" : ", " + text_of(listed)) + (keeps ? ", keepdims)" : ")");
    const int kind = random_.between(0, 6);
    int result = 0;
    if (kind < 2) {
      result = emit(
          "sum($" + rest, {{summand(x)}},
          [=](In in) { return sum(tensor_at(in), dims, {.keepdims = keeps}); }, Effect::kSum);
    } else if (kind < 4) {
      require(shape_of(x).numel() > 0);
      result = emit(
          "mean($" + rest, {{bounded(x)}},
          [=](In in) { return mean(tensor_at(in), dims, {.keepdims = keeps}); }, Effect::kSum);
    } else if (kind == 4) {
      const int other = fitted(pick_value(), shape_of(x));
      result = emit(
          "dot($, $" + rest, {{bounded(x)}, {bounded(other)}},
          [=](In in) { return dot(in[0], in[1], dims, {.keepdims = keeps}); }, Effect::kSum);
    } else {
      // Which of two zeros is the extreme depends on the order. Adding 0 makes them one.
      const bool has_zeros = is_inexact(dtype_at(x)) && any(values_[x].detach() == 0).item<bool>();
      result = emit((kind == 5 ? "min($" : "max($") + rest + (has_zeros ? " + 0" : ""),
                    prepared({{x}}, {kExactBits}), [=](In in) {
                      const ShardTensor extreme =
                          kind == 5 ? min(tensor_at(in), dims, {.keepdims = keeps})
                                    : max(tensor_at(in), dims, {.keepdims = keeps});
                      return has_zeros ? extreme + 0 : extreme;
                    });
    }
    if (tolerance(result) < kHalfTolerance && random_.chance(40))
      applied(random_.pick(kArithmetic), {x}, {result});
  }

  void add_unfusable(int x) {
    const Shape shape = shape_of(x);
    const int dim = pick_dim(x);
    const int kind = random_.between(0, 2);
    if (kind == 0) {
      Shape reversed = shape;
      std::ranges::reverse(reversed);
      if (random_.chance(40)) reversed = {shape.numel()};
      emit("reshape($, " + to_string(reversed) + ")", {{x}},
           [=](In in) { return reshape(tensor_at(in), reversed); });
    } else if (kind == 1) {
      emit(
          "cumsum($, " + to_string(dim) + ")", {{summand(x)}},
          [=](In in) { return cumsum(tensor_at(in), dim); }, Effect::kSum);
    } else {
      require(shape.size() >= 2 && shape[shape.size() - 2] < 50);
      const int factor = summand(x);
      emit(
          "matmul($, transpose($, -1, -2))", {{factor}, {factor}},
          [](In in) { return matmul(tensor_at(in), transpose(tensor_at(in, 1), -1, -2)); },
          Effect::kSum);
    }
  }

  Random& random_;
  ProgramOptions options_;
  DeviceMesh mesh_;
  RandomProgram program_;
  DType main_dtype_ = DType::kFloat64;
  bool is_double_only_ = false;
  int64_t most_elements_ = 0;
  std::vector<ShardTensor> leaves_;

  // These have one entry for each value. A view has the tolerance of the owner of its storage.
  std::vector<ShardTensor> values_;
  std::vector<int> owners_;
  std::vector<double> tolerances_;
  std::vector<bool> is_used_;
};

}  // namespace

std::vector<ShardTensor> RandomProgram::run(const std::vector<ShardTensor>& arguments,
                                            const Observer& observe) const {
  const int count = static_cast<int>(statements.size());
  std::vector<int> last_uses(inputs.size() + statements.size(), 0);
  for (int step = 0; step < count; ++step) {
    for (const Argument& argument : statements[step].arguments) {
      if (argument.index >= 0) last_uses[argument.index] = step;
    }
  }
  for (const Output& output : outputs) last_uses[output.index] = count;

  std::vector<ShardTensor> values = arguments;
  for (int step = 0; step < count; ++step) {
    values.push_back(statements[step].run(operands_of(statements[step].arguments, values)));
    if (observe && values.back().defined()) observe(step, values.back());
    for (size_t index = 0; index < values.size(); ++index) {
      if (last_uses[index] <= step) values[index] = ShardTensor();
    }
  }
  std::vector<ShardTensor> results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) results.push_back(values[output.index]);
  return results;
}

std::string RandomProgram::text() const {
  std::string lines;
  for (const Statement& statement : statements) lines += "  " + statement.text + "\n";
  lines += "  return";
  for (const Output& output : outputs) lines += " " + name_of(output.index);
  return lines + "\n";
}

RandomProgram random_program(Random& random, uint64_t draw_seed, const ProgramOptions& options) {
  while (true) {
    if (std::optional<RandomProgram> program = ProgramBuilder(random, draw_seed, options).build())
      return *program;
  }
}

ShardSpec spec_without_partial(const ShardTensor& x) {
  const std::vector<Placement> placements = internal::replace_partial(x.placements(), Replicate());
  if (placements == x.placements()) return x.spec();
  return ShardSpec(x.mesh(), x.shape(), placements, x.spec().cuts());
}

}  // namespace shardtensor::test
