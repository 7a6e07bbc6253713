// This file defines the functions that cell_math.h declares, on top of the operators' loops. They
// get their names from labels, since GCC would give a plain definition vector forms of its own.

#include "shardtensor/stencil/cell_math.h"

#include <array>

#include "shardtensor/kernels/cpu/dense_loops.h"

namespace shardtensor::internal {
namespace {

// All these loops give the same bits, so a vector and a single number agree.
template <Function kFunction, typename T, int64_t kBytes>
SHARDTENSOR_INLINE void apply_to_lanes(void* results, const void* a, const void* b) {
  static const DenseLoop kLoop = [] {
    const DenseLoop quick = single_vector_loop(kFunction, dtype_of<T>(), kBytes);
    return quick != nullptr ? quick : cpu::dense_loop(kFunction, dtype_of<T>());
  }();
  const std::array<const void*, 2> operands = {a, b};
  kLoop(kBytes / int64_t{sizeof(T)}, results, operands.data());
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)

// These define the function `form`, of one or two arguments of the type `V`, as the symbol `label`.
#define SHARDTENSOR_FORM_v(form, label, function, T, V, attributes) \
  attributes V form(V x) noexcept asm(label);                       \
  attributes V form(V x) noexcept {                                 \
    apply_to_lanes<Function::function, T, sizeof x>(&x, &x, &x);    \
    return x;                                                       \
  }
#define SHARDTENSOR_FORM_vv(form, label, function, T, V, attributes) \
  attributes V form(V x, V y) noexcept asm(label);                   \
  attributes V form(V x, V y) noexcept {                             \
    apply_to_lanes<Function::function, T, sizeof x>(&x, &x, &y);     \
    return x;                                                        \
  }

// The x86-64 vector function ABI names a form by a letter for the instruction set, the number of
// lanes, and a `v` for each argument.
#ifdef __x86_64__
#define SHARDTENSOR_VECTOR_FORM(name, function, T, arguments, letter, lanes, instructions)      \
  using name##_##T##_##letter##_vector = T __attribute__((vector_size(lanes * sizeof(T))));     \
  SHARDTENSOR_FORM_##arguments(                                                                 \
      name##_##T##_##letter, "_ZGV" #letter "N" #lanes #arguments "_shardtensor_" #name "_" #T, \
      function, T, name##_##T##_##letter##_vector, __attribute__((target(instructions))))
#else
#define SHARDTENSOR_VECTOR_FORM(...)
#endif

#define SHARDTENSOR_FORMS(name, function, T, arguments, sse_lanes, avx_lanes, avx512_lanes) \
  SHARDTENSOR_FORM_##arguments(name##_##T, "shardtensor_" #name "_" #T, function, T, T, )   \
      SHARDTENSOR_VECTOR_FORM(name, function, T, arguments, b, sse_lanes, "sse2")           \
          SHARDTENSOR_VECTOR_FORM(name, function, T, arguments, c, avx_lanes, "avx")        \
              SHARDTENSOR_VECTOR_FORM(name, function, T, arguments, d, avx_lanes, "avx2")   \
                  SHARDTENSOR_VECTOR_FORM(name, function, T, arguments, e, avx512_lanes,    \
                                          "avx512f")

#define SHARDTENSOR_ALL_FORMS(name, function, arguments)        \
  SHARDTENSOR_FORMS(name, function, float, arguments, 4, 8, 16) \
  SHARDTENSOR_FORMS(name, function, double, arguments, 2, 4, 8)
#define SHARDTENSOR_UNARY_FORMS(name, function) SHARDTENSOR_ALL_FORMS(name, function, v)

SHARDTENSOR_UNARY_CELL_FUNCTIONS(SHARDTENSOR_UNARY_FORMS)
SHARDTENSOR_ALL_FORMS(pow, kPow, vv)

// NOLINTEND(bugprone-macro-parentheses)

}  // namespace shardtensor::internal
