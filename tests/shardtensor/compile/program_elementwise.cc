// This file draws elementwise statements, casts, constants and random sources.

#include "tests/shardtensor/compile/program_builder.h"

namespace shardtensor::test::programs {

namespace {

struct Unary {
  const char* name;
  ShardTensor (*fn)(const ShardTensor&, const ShardTensor&);
  Domain domain;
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

}  // namespace

int ProgramBuilder::applied(const Binary& binary, const Argument& a, const Argument& b) {
  return emit(std::string(binary.name) + "($, $)", prepared({a, b}, {binary.first, binary.second}),
              [fn = binary.fn](In in) { return fn(in[0], in[1], {}); });
}

int ProgramBuilder::combined(const std::vector<Binary>& choices, int x) {
  const Binary binary = random_.pick(choices);
  const Argument other = pick_partner(x);
  return random_.chance(60) ? applied(binary, {x}, other) : applied(binary, other, {x});
}

void ProgramBuilder::add_arithmetic(int x) {
  combined(!is_inexact(dtype_at(x)) && random_.chance(60) ? kBitwise : kArithmetic, x);
}

void ProgramBuilder::add_other_binary(int x) {
  if (random_.chance(15)) {
    // Small powers have paths of their own.
    const int exponent = random_.between(0, 4);
    emit("pow($, $)", prepared({{x}, {.number = exponent}}, {kAnyReal, kAnyReal}),
         [](In in) { return pow(in[0], in[1]); });
  } else {
    combined(random_.chance(15) ? kComparisons : kOtherBinaries, x);
  }
}

void ProgramBuilder::add_unary(int x) {
  const Unary unary = random_.pick(kUnaries);
  emit(std::string(unary.name) + "($)", prepared({{x}}, {unary.domain}),
       [fn = unary.fn](In in) { return fn(tensor_at(in), {}); });
}

void ProgramBuilder::add_choice(int x) {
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

void ProgramBuilder::add_cast(int x) {
  DType dtype = random_dtype();
  for (int tries = 0; tries < 6 && dtype == dtype_at(x); ++tries) dtype = random_dtype();
  require(tolerance(x) == 0 || is_inexact(dtype));
  emit("astype($, " + to_string(dtype) + ")", prepared({{x}}, {kAnyComplex}),
       [=](In in) { return astype(tensor_at(in), dtype); });
}

void ProgramBuilder::add_source(int x) {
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
  const int source = emit(names[kind] + "spec of $, " + to_string(dtype) + ")", {{x}}, [=](In in) {
    const ShardSpec spec = spec_without_partial(tensor_at(in));
    if (kind == 0) return uniform(spec, {.low = -1, .high = 2, .dtype = dtype});
    if (kind == 1) return normal(spec, {.mean = 0.1, .stddev = 0.5, .dtype = dtype});
    if (kind == 2) return randint(spec, 0, 3, {.dtype = dtype});
    return kind == 3 ? zeros(spec, dtype) : full(spec, 1, dtype);
  });
  if (random_.chance(60)) applied(random_.pick(kArithmetic), {x}, {source});
}

}  // namespace shardtensor::test::programs
