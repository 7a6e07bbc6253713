#include "shardtensor/kernels/cpu/tile_program.h"

#include <algorithm>
#include <cstring>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/kernels/cpu/tile_copy.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr size_t kMostCachedPrograms = 512;

struct ProgramKey {
  uint64_t hash() const {
    Hash hash;
    for (const Instruction& instruction : program.instructions)
      hash.add(instruction.function).add(instruction.dtype).add_all(instruction.operands);
    return hash.value();
  }
  friend bool operator==(const ProgramKey&, const ProgramKey&) = default;

  FusedProgram program;
  bool may_use_machine_code;
};

template <typename T>
void take_imaginary_parts(int64_t count, void* results, const void* const* operands) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<T*>(results)[i] = static_cast<const T*>(operands[0])[2 * i + 1];
}

template <typename T>
void join_parts(int64_t count, void* results, const void* const* operands) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<T*>(results)[2 * i] = static_cast<const T*>(operands[0])[i];
    static_cast<T*>(results)[2 * i + 1] = static_cast<const T*>(operands[1])[i];
  }
}

// `working` is the dtype of the last operand. The instruction is no cast.
DenseLoop loop_of(const Instruction& instruction, DType working) {
  const bool is_single = real_dtype(working) == DType::kFloat32;
  if (instruction.opcode == Opcode::kImaginaryPart)
    return is_single ? &take_imaginary_parts<float> : &take_imaginary_parts<double>;
  if (instruction.opcode == Opcode::kComplex)
    return is_single ? &join_parts<float> : &join_parts<double>;
  return dense_loop(instruction.function, working);
}

}  // namespace

class TileProgram::Builder {
 public:
  Builder(TileProgram& built, bool uses_machine_code)
      : built_(built),
        program_(built.program_),
        uses_machine_code_(uses_machine_code),
        slots_(program_.instructions.size(), -1),
        last_uses_(program_.instructions.size(), -1) {}

  // Returns false if machine code was refused.
  bool build() {
    const int count = static_cast<int>(program_.instructions.size());
    for (int value = 0; value < count; ++value) {
      const Instruction& instruction = at(value);
      if (instruction.opcode == Opcode::kLoad) slots_[value] = instruction.operands[0];
      for_each_operand(value, [&](int operand) { last_uses_[operand] = value; });
    }
    for (int first = 0; first < count;) {
      Segment segment = {DType::kBool};
      first = std::max(find_segment(first, segment), first + 1);
      if (!segment.instructions.empty()) ++segments_;
    }
    for (int first = 0; first < count;) {
      Segment segment = {DType::kBool};
      const int end = std::max(find_segment(first, segment), first + 1);
      if (!segment.instructions.empty()) {
        if (!add_machine_code(segment, end)) return false;
      } else if (at(first).is_computed()) {
        add_instruction(first);
      }
      for (int value = first; value < end; ++value) add_outputs(value);
      // Buffers are freed only now, so that no step writes to one that it reads.
      for (int value = 0; value < end; ++value) {
        if (std::max(last_uses_[value], value) < end && std::max(last_uses_[value], value) >= first)
          free_buffer(value);
      }
      first = end;
    }
    return true;
  }

 private:
  const Instruction& at(int value) const { return program_.instructions[value]; }

  template <typename Fn>
  void for_each_operand(int value, Fn fn) const {
    for (const int operand : at(value).operands) {
      if (at(value).is_computed() && operand != Instruction::kNone) fn(operand);
    }
  }

  // Adds to `segment` the instructions from `first` on that it can hold, and returns their end.
  int find_segment(int first, Segment& segment) const {
    int end = first;
    for (; uses_machine_code_ && end < std::ssize(program_.instructions); ++end) {
      if (!at(end).is_computed()) continue;
      const std::optional<DType> dtype = segment_dtype(program_, at(end));
      const auto is_open = [](DType any) { return any == DType::kBool; };
      if (!dtype || !(is_open(*dtype) || is_open(segment.dtype) || *dtype == segment.dtype)) break;
      segment.dtype = std::max(segment.dtype, *dtype);
      segment.instructions.push_back(end);
    }
    return end;
  }

  int new_buffer(DType dtype, int number = -1) {
    const auto free = std::ranges::find_if(free_, [&](int slot) {
      return number < 0 && built_.buffers_[slot - built_.first_buffer()].dtype == dtype;
    });
    if (free != free_.end()) {
      const int slot = *free;
      free_.erase(free);
      return slot;
    }
    built_.buffers_.push_back({dtype, number});
    return built_.first_buffer() + static_cast<int>(built_.buffers_.size()) - 1;
  }

  void free_buffer(int value) {
    if (at(value).is_computed() && slots_[value] >= built_.first_buffer())
      free_.push_back(slots_[value]);
  }

  int slot_to_read(int value) {
    if (slots_[value] < 0) slots_[value] = new_buffer(at(value).dtype, at(value).operands[0]);
    return slots_[value];
  }

  // A value that is an output is computed in its place.
  int slot_to_write(int value) {
    const auto output = std::ranges::find(program_.outputs, FusedProgram::Output{value});
    return slots_[value] =
               output != program_.outputs.end()
                   ? program_.inputs + static_cast<int>(output - program_.outputs.begin())
                   : new_buffer(at(value).dtype);
  }

  void add_operand(Step& step, int slot, DType dtype) {
    step.slots[step.count] = slot;
    step.items[step.count++] = item_size(dtype);
  }

  bool add_machine_code(Segment& segment, int end) {
    for (const int value : segment.instructions) {
      const bool is_output =
          std::ranges::count(program_.outputs, value, &FusedProgram::Output::value) != 0;
      if (is_output || last_uses_[value] >= end)
        segment.stores.push_back({value, slot_to_write(value)});
    }
    // The segments share the prefetches, so that memory is busy all the time.
    for (int slot = built_.first_prefetch() + static_cast<int>(built_.code_.size());
         slot < built_.first_buffer(); slot += segments_)
      segment.prefetches.push_back(slot);
    std::unique_ptr<MachineCode> code = generate_machine_code(program_, segment, slots_);
    if (code == nullptr) return false;
    built_.steps_.push_back({.kind = Step::Kind::kMachineCode, .code = code->loop()});
    built_.code_.push_back(std::move(code));
    return true;
  }

  void add_instruction(int value) {
    const Instruction& instruction = at(value);
    Step step = {instruction.opcode == Opcode::kCast ? Step::Kind::kConvert
                                                     : Step::Kind::kDenseLoop};
    add_operand(step, slot_to_write(value), instruction.dtype);
    DType working = instruction.dtype;
    for_each_operand(value, [&](int operand) {
      working = at(operand).dtype;
      add_operand(step, slot_to_read(operand), working);
    });
    if (step.kind == Step::Kind::kConvert) {
      step.converter.emplace(instruction.dtype, working);
    } else {
      step.loop = loop_of(instruction, working);
    }
    built_.steps_.push_back(step);
  }

  // Adds the reductions of a value, and copies it to the outputs that it was not computed in.
  void add_outputs(int value) {
    const DType dtype = at(value).dtype;
    for (int index = 0; index < std::ssize(program_.outputs); ++index) {
      const FusedProgram::Output& output = program_.outputs[index];
      const int slot = program_.inputs + index;
      if (output.value != value || slots_[value] == slot) continue;
      Step step = {output.reduction ? Step::Kind::kReduce : Step::Kind::kConvert};
      add_operand(step, slot, built_.dtype_of_slot(slot));
      add_operand(step, slot_to_read(value), dtype);
      if (output.reduction) {
        step.reduce = reduce_loops(*output.reduction, dtype);
      } else {
        step.converter.emplace(dtype, dtype);
      }
      built_.steps_.push_back(step);
    }
  }

  TileProgram& built_;
  const FusedProgram& program_;
  bool uses_machine_code_;
  std::vector<int> slots_;
  std::vector<int> last_uses_;
  std::vector<int> free_;
  int segments_ = 0;
};

std::shared_ptr<const TileProgram> TileProgram::cached(const FusedProgram& program,
                                                       bool& was_built) {
  thread_local LruCache<ProgramKey, std::shared_ptr<const TileProgram>> cache(kMostCachedPrograms);
  const bool may_use_machine_code = !thread_context.forbids_machine_code;
  return cache.get({program, may_use_machine_code}, [&] {
    was_built = true;
    return std::make_shared<const TileProgram>(program, may_use_machine_code);
  });
}

TileProgram::TileProgram(FusedProgram program, bool may_use_machine_code)
    : program_(std::move(program)), slot_dtypes_(program_.inputs) {
  for (const Instruction& instruction : program_.instructions) {
    widest_item_ = std::max(widest_item_, item_size(instruction.dtype));
    if (instruction.opcode == Opcode::kLoad)
      slot_dtypes_[instruction.operands[0]] = instruction.dtype;
  }
  for (const FusedProgram::Output& output : program_.outputs) {
    const DType dtype = program_.instructions[output.value].dtype;
    slot_dtypes_.push_back(output.reduction ? widest(dtype) : dtype);
  }
  if (Builder(*this, may_use_machine_code && cpu::has_machine_code()).build()) return;
  steps_.clear();
  buffers_.clear();
  code_.clear();
  Builder(*this, /*uses_machine_code=*/false).build();
}

void TileProgram::run_dense(const Step& step, const TileRows* slots, int64_t rows,
                            int64_t columns) {
  bool is_one_row = true;
  for (int index = 0; index < step.count && rows > 1; ++index)
    is_one_row &= slots[step.slots[index]].row_step == columns * step.items[index];
  if (is_one_row) columns *= std::exchange(rows, 1);
  const TileRows& to = slots[step.slots[0]];
  if (step.converter) {
    const TileRows& from = slots[step.slots[1]];
    return (*step.converter)({rows,
                              columns,
                              {to.data, to.row_step, step.items[0]},
                              {from.data, from.row_step, step.items[1]}});
  }
  std::array<const void*, kMostOperands> operands = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int index = 1; index < step.count; ++index) {
      const TileRows& from = slots[step.slots[index]];
      operands[index - 1] = from.data + row * from.row_step;
    }
    step.loop(columns, to.data + row * to.row_step, operands.data());
  }
}

void TileProgram::run_reduction(const Step& step, const TileRows* slots, int64_t rows,
                                int64_t columns, int64_t total_step) {
  const TileRows& totals = slots[step.slots[0]];
  const TileRows& terms = slots[step.slots[1]];
  if (total_step == 0 && totals.row_step == 0) {
    if (terms.row_step == columns * step.items[1]) columns *= std::exchange(rows, 1);
    return step.reduce.fold_rows(rows, columns, terms.row_step, totals.data, terms.data);
  }
  // Short rows are added column by column, which fills the vectors.
  if (total_step == 0 && totals.row_step == step.items[0] && columns < rows && columns <= 16) {
    alignas(64) std::array<std::byte, 2048> column;
    const int64_t item = step.items[1];
    const int64_t most = std::ssize(column) / item;
    for (int64_t row = 0; row < rows; row += most) {
      const int64_t count = std::min(most, rows - row);
      for (int64_t i = 0; i < columns; ++i) {
        copy_tile(item, {1,
                         count,
                         {column.data(), 0, item},
                         {terms.data + row * terms.row_step + i * item, 0, terms.row_step}});
        step.reduce.accumulate(count, totals.data + row * totals.row_step, column.data());
      }
    }
    return;
  }
  const auto combine = total_step == 0 ? step.reduce.fold : step.reduce.accumulate;
  const int64_t run = total_step == 0 || total_step == step.items[0] ? columns : 1;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < columns; first += run) {
      combine(run, totals.data + row * totals.row_step + first * total_step,
              terms.data + row * terms.row_step + first * step.items[1]);
    }
  }
}

void TileProgram::run(const TileRows* slots, int64_t rows, int64_t columns, bool is_dense,
                      const NumberLanes* numbers, const int64_t* total_steps) const {
  for (const Step& step : steps_) {
    if (step.kind == Step::Kind::kMachineCode) {
      step.code(slots, is_dense ? 1 : rows, is_dense ? rows * columns : columns, numbers);
    } else if (step.kind == Step::Kind::kReduce) {
      run_reduction(step, slots, rows, columns, total_steps[step.slots[0] - program_.inputs]);
    } else {
      run_dense(step, slots, rows, columns);
    }
  }
}

Scalar evaluate_instruction(const Instruction& instruction, std::span<const Scalar> operands) {
  std::array<double, 2> result = {};
  std::array<const void*, kMostOperands> values = {};
  std::ranges::transform(operands, values.begin(), &Scalar::data);
  if (instruction.opcode == Opcode::kCast) {
    const auto at = [](const void* data) {
      return Tile::Operand{static_cast<std::byte*>(const_cast<void*>(data)), 0, 0};
    };
    Converter(instruction.dtype, operands[0].dtype())({1, 1, at(result.data()), at(values[0])});
  } else {
    loop_of(instruction, operands.back().dtype())(1, result.data(), values.data());
  }
  return {instruction.dtype, result.data()};
}

}  // namespace shardtensor::internal::cpu
