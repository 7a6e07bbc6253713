#pragma once

// Seeded programs of operators, for comparing a compiled function with the plain one.

#include <shardtensor/shardtensor.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/reference.h"

namespace shardtensor::test {

struct ProgramOptions {
  /// The program has derivatives that are well conditioned, and no 16-bit floats.
  bool is_differentiable = false;
  /// If this is not 0, the first input has about this many elements.
  int64_t elements = 0;
};

/// The values of a program are numbered: first come the inputs, and then one for each statement.
struct RandomProgram {
  struct Input {
    Tensor values;
    bool needs_gradient = false;
  };

  /// An argument is the value with this index or, if the index is negative, the number.
  struct Argument {
    int index = -1;
    Scalar number = {};
  };

  struct Statement {
    std::string text;
    std::vector<Argument> arguments;
    /// A write in place returns an undefined tensor.
    std::function<ShardTensor(const std::vector<Operand>&)> run;
    /// The result has no floating-point sum upstream at the time that it is made.
    bool is_exact = true;
  };

  struct Output {
    int index = 0;
    /// This is the error allowed, relative to the largest element or to 1. With 0, bits must match.
    double tolerance = 0;
    /// This is the largest absolute value, or 1 if that is more.
    double magnitude = 1;
  };

  using Observer = std::function<void(int statement, const ShardTensor& result)>;

  /// Returns the outputs, which start with the inputs. Each handle is dropped after its last use,
  /// as a temporary's is. `observe` sees the result of each statement that has one.
  std::vector<ShardTensor> run(const std::vector<ShardTensor>& arguments,
                               const Observer& observe = {}) const;

  /// Returns the statements and the outputs, one to a line.
  std::string text() const;

  std::vector<Input> inputs;
  std::vector<Statement> statements;
  std::vector<Output> outputs;
  double derivative_tolerance = 0;
};

/// Draws a program, which is the same on every rank. It does not communicate. The program's random
/// draws are well conditioned if the default generator starts with `draw_seed`.
RandomProgram random_program(Random& random, uint64_t draw_seed, const ProgramOptions& options);

/// Returns the spec of `x`, with `Replicate` in place of `Partial`.
ShardSpec spec_without_partial(const ShardTensor& x);

}  // namespace shardtensor::test
