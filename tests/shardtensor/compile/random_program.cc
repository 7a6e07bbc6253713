#include "tests/shardtensor/compile/random_program.h"

#include "tests/shardtensor/compile/program_builder.h"

namespace shardtensor::test {

using programs::name_of;
using programs::operands_of;
using programs::ProgramBuilder;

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
