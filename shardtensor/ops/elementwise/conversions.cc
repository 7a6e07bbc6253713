// Copies, casts, and the parts of complex numbers.

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/elementwise/pointwise.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

ShardTensor pass_on(const BackwardContext& from, int /*input*/) { return from.gradient(); }

// Of a complex `x`, whose storage it shares.
ShardTensor component(const ShardTensor& x, bool is_imaginary) {
  const ShardTensor value = aligned(x, common_spec({&x, 1}, /*is_linear=*/true));
  return record(wrap(value.spec(), part_of(value.local(), is_imaginary)), {x}, {},
                [=](const BackwardContext& from, int) {
                  return is_imaginary ? complex(0, from.gradient()) : from.gradient();
                });
}

}  // namespace

ShardTensor clone(const ShardTensor& x) {
  const OperatorCall call("clone", x);
  return record(copy_under(x, x.spec(), x.dtype()), {x}, {}, pass_on);
}

ShardTensor astype(const ShardTensor& x, DType dtype) {
  const OperatorCall call("astype", x);
  return record(copy_under(x, dtype == x.dtype() ? x.spec() : resolved_spec(x), dtype), {x}, {},
                pass_on);
}

ShardTensor real(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("real", x);
  return stored(call.in_place_of_view(clone(is_complex(x.dtype()) ? component(x, false) : x)), out);
}

ShardTensor imag(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("imag", x);
  return is_complex(x.dtype()) ? stored(call.in_place_of_view(clone(component(x, true))), out)
                               : where(false, x, false, out);
}

ShardTensor conj(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("conj", x);
  if (!is_complex(x.dtype())) return stored(clone(x), out);
  return Pointwise{"conj",
                   Function::kConj,
                   {},
                   {},
                   [](const GradArgs& p) { return conj(p.g); },
                   /*is_linear=*/true}(x, out);
}

ShardTensor abs(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("abs", x);
  if (x.dtype() == DType::kBool) return stored(clone(x), out);
  if (!is_complex(x.dtype()))
    return Pointwise{"abs", Function::kAbs, {}, {kKeepA}, [](const GradArgs& p) {
                       return p.g * sign(p.a);
                     }}(x, out);
  const ShardTensor value = placed_as(x, resolved_spec(x));
  return hypot(component(value, false), component(value, true), out);
}

ShardTensor angle(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("angle", x);
  if (!is_complex(x.dtype())) return atan2(0, x, out);
  const ShardTensor value = placed_as(x, resolved_spec(x));
  return atan2(component(value, true), component(value, false), out);
}

ShardTensor complex(const Operand& real, const Operand& imag, const ShardTensor& out) {
  const std::vector<ShardTensor> parts = on_one_mesh("complex", Operands{real, imag});
  const OperatorCall call("complex", parts);
  const DType dtype = result_type(parts);
  if (is_complex(dtype)) throw_invalid_argument("its parts have to be real");
  const ShardTensor result = allocate(call.name(), common_spec(parts),
                                      promote_types(inexact_dtype(dtype), DType::kComplex64));
  for (const bool is_imaginary : {false, true}) {
    write(wrap(result.spec(), part_of(result.local(), is_imaginary)), parts[is_imaginary ? 1 : 0]);
  }
  const auto adjoint = [](const BackwardContext& from, int input) {
    return component(from.gradient(), input == 1);
  };
  return stored(record(result, {parts[0], parts[1]}, {}, adjoint), out);
}

}  // namespace shardtensor
