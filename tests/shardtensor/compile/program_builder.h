#pragma once

// The builder tries each statement on a mesh of one rank as it draws it. So it learns the shapes,
// dtypes and values, and drops the statements that the library refuses.
//
// A sum may round differently when it is fused. Whatever follows it, and all of a differentiable
// program, is kept well conditioned: operands are scaled down, moved away from singularities, and
// reach a kink or a jump only if their bits are certain.

#include <optional>

#include "tests/shardtensor/compile/random_program.h"

namespace shardtensor::test::programs {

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

struct Binary {
  const char* name;
  ShardTensor (*fn)(const Operand&, const Operand&, const ShardTensor&);
  Domain first;
  Domain second;
};

constexpr double kLargestOperand = 4;
constexpr double kHalfTolerance = 2e-2;

/// The builder throws this to give up on the statement that it is drawing.
struct Rejected {};

inline void require(bool holds) {
  if (!holds) throw Rejected();
}

inline std::string name_of(int index) { return "t" + to_string(index); }
inline std::string text_of(const std::vector<int>& dims) { return to_string(Shape(dims)); }
inline const ShardTensor& tensor_at(In in, int position = 0) { return *in[position].sharded(); }

/// Returns the operands that `arguments` stand for, given the values so far.
std::vector<Operand> operands_of(const std::vector<Argument>& arguments,
                                 const std::vector<ShardTensor>& values);

/// Draws one `RandomProgram`. Its methods refer to values by their indices in the program.
class ProgramBuilder {
 public:
  ProgramBuilder(Random& random, uint64_t draw_seed, const ProgramOptions& options)
      : random_(random), options_(options), mesh_(World::alone(), {1}) {
    manual_seed(mesh_.world(), draw_seed);
  }

  /// Returns nothing if the program overwrites a tensor that its gradient needs.
  std::optional<RandomProgram> build();

 private:
  enum class Effect : uint8_t { kCopy, kView, kWrite, kSum };

  // program_builder.cc has the inputs, the outputs, and what is known about the values.

  DType random_dtype();
  Shape random_shape();
  Tensor random_values(const Shape& shape, DType dtype, bool has_special_values);
  void add_inputs();
  void choose_outputs();
  bool has_gradient() const;

  Shape shape_of(int index) const;
  DType dtype_at(int index) const;
  double tolerance(int index) const;
  /// Returns the largest absolute value, which is NaN if any element is.
  double magnitude(int index) const;
  void add_value(const ShardTensor& value, int owner, double allowed_error);
  /// Runs a statement, adds it to the program and returns the index of its value. In `text`, each
  /// `$` stands for the next argument. A write has its target as the first argument.
  int emit(std::string text, const std::vector<Argument>& arguments, const Run& run,
           Effect effect = Effect::kCopy);
  bool is_acceptable(const ShardTensor& result) const;
  void add_statements();

  // program_operands.cc picks operands, and makes them fit.

  /// Picks a value, and most often a recent one, so that chains grow long.
  int pick_value();
  int pick_dim(int index);
  std::vector<int> pick_dims(int index);
  int64_t pick_below(int64_t count);
  Argument pick_number();
  /// Slices and pads `x` until it broadcasts to `shape` or, if `is_strict`, has that shape.
  int fitted(int x, const Shape& shape, bool is_strict = false);
  /// Picks a number, or a value that broadcasts with `x`. It may make the result larger than `x`.
  Argument pick_partner(int x, bool may_be_larger = true);
  int scaled(int x, double factor);
  /// Returns `x`, scaled down if it is large. Its elements have to be finite.
  int bounded(int x);
  int moved_into(Domain domain, int x);
  bool needs_care(const std::vector<Argument>& arguments) const;
  /// Makes the arguments fit for a function with these domains.
  std::vector<Argument> prepared(std::vector<Argument> arguments,
                                 const std::vector<Domain>& domains);

  // The next three groups add statements that use the value `x`. These are in
  // program_elementwise.cc.

  int applied(const Binary& binary, const Argument& a, const Argument& b);
  int combined(const std::vector<Binary>& choices, int x);
  void add_arithmetic(int x);
  void add_other_binary(int x);
  void add_unary(int x);
  void add_choice(int x);
  void add_cast(int x);
  /// Adds a random draw or a constant under the spec of `x`, and mostly uses it at once.
  void add_source(int x);

  // These are in program_shapes.cc.

  int sliced(int x, int dim, int64_t start, int64_t stop, int64_t step = 1);
  /// Returns a slice with this extent along `dim`, at a random offset and with a random step.
  int narrowed(int x, int dim, int64_t extent);
  int padded(int x, const std::vector<Sides<int64_t>>& widths);
  int selected(int x, int dim);
  int rolled(int x, const std::vector<int>& dims);
  std::vector<Sides<int64_t>> pick_widths(int x);
  /// Returns a slice that lacks a few elements along one dimension, or a half or more of them.
  int random_slice(int x);
  int flipped(int x);
  void add_shift(int x);
  /// Combines two shifts of one value, as a difference on a grid does.
  void add_stencil(int x);
  void add_rearrangement(int x);
  void add_join(int x);

  // These are in program_writes_and_sums.cc.

  void add_write(int x);
  /// Integers add up exactly, whatever their size.
  int summand(int x);
  void add_reduction(int x);
  void add_unfusable(int x);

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

}  // namespace shardtensor::test::programs
