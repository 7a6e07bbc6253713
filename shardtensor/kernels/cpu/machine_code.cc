#include "shardtensor/kernels/cpu/machine_code.h"

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_XBYAK && defined(__x86_64__)

#include <xbyak/xbyak.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "shardtensor/kernels/cpu/vector_code.h"

namespace shardtensor::internal::cpu {
namespace {

using Kind = VectorOp::Kind;
using Xbyak::Ymm;

constexpr int kVectorBytes = 32;
// The last register is left for the mask of a row's tail and for packing bools.
constexpr int kRegisters = 15;
// Complex numbers are prefetched this many cache lines ahead.
constexpr int kPairsAhead = 8;

// Returns the most computed values that are needed at one time.
int register_pressure(std::span<const VectorOp> ops) {
  std::vector<bool> is_live(ops.size());
  int live = 0;
  int most = 0;
  for (size_t index = ops.size(); index-- > 0;) {
    if (is_live[index]) --live;
    for (const int operand : ops[index].operands) {
      if (operand < 0 || ops[operand].is_in_memory() || is_live[operand]) continue;
      is_live[operand] = true;
      most = std::max(most, ++live);
    }
  }
  return most;
}

// Several vectors take each step side by side, since a chain of steps would wait for each result.
int vectors_per_turn(std::span<const VectorOp> ops) {
  const int pressure = register_pressure(ops);
  if (ops.size() > 1000 || pressure > 16) return 1;
  return pressure <= 5 ? 4 : 2;
}

bool is_commutative(Kind kind) {
  return kind == Kind::kAdd || kind == Kind::kMultiply || kind == Kind::kAnd || kind == Kind::kOr ||
         kind == Kind::kXor;
}

// The loop's arguments arrive in rdi, rsi, rdx and rcx. The column is in r8, and rax is scratch.
// If there are complex numbers in memory, r15 holds twice the column.
class Avx2Loop final : public MachineCode, private Xbyak::CodeGenerator {
 public:
  Avx2Loop(std::vector<VectorOp> ops, const Segment& segment)
      : CodeGenerator(4096 + 512 * ops.size(), Xbyak::DontSetProtectRWE),
        ops_(std::move(ops)),
        prefetches_(segment.prefetches),
        is_double_(segment.dtype == DType::kFloat64),
        lanes_(is_double_ ? 4 : 8) {
    for (const VectorOp& op : ops_) {
      const bool has_slot = op.kind <= Kind::kBoolInput || op.is_store();
      has_complex_ |= op.of_pair >= 0;
      if (has_slot && std::ranges::count(slots_, op.detail) == 0) slots_.push_back(op.detail);
    }
    if (has_complex_) {
      pointers_.pop_back();
      prefetches_.clear();
    }
    slots_.insert(slots_.end(), prefetches_.begin(), prefetches_.end());
    setDefaultJmpNEAR(true);
    emit_function(vectors_per_turn(ops_));
    emit_constants();
  }

  bool make_executable() { return setProtectModeRE(/*throwException=*/false); }
  Loop loop() const override { return getCode<Loop>(); }

 private:
  // A value is the result of one operation for one of the vectors of a turn.
  struct Value {
    std::vector<int> uses;  // These are positions in the turn, with the next one last.
    int reg = -1;
    int spill = -1;
  };

  // The frame has the three masks of the tail, a pointer for each slot, and then the spilled
  // values.
  Xbyak::Address tail_mask(int of_pair) const { return ptr[rsp + (of_pair + 1) * kVectorBytes]; }
  Xbyak::Address pointer_in_frame(size_t index) const { return ptr[rsp + 96 + 8 * index]; }
  size_t spill_offset(int spill) const { return (4 + slots_.size() / 4 + spill) * kVectorBytes; }

  void emit_function(int vectors) {
    const std::array saved = {rbp, rbx, r12, r13, r14, r15};
    Xbyak::Label setup;
    Xbyak::Label row;
    for (const Xbyak::Reg64& reg : saved) push(reg);
    // The size of the frame is known only after the loops, so the code that makes it follows them.
    jmp(setup);
    L(row);
    xor_(r8d, r8d);
    if (vectors > 1) emit_loop(vectors);
    emit_loop(1);
    Xbyak::Label row_done;
    cmp(r8, rdx);
    jae(row_done);
    emit_turn(1, /*is_tail=*/true);
    L(row_done);
    Xbyak::Label done;
    dec(rsi);
    jz(done);
    for (size_t index = 0; index < slots_.size(); ++index) {
      const Xbyak::Address row_step = ptr[rdi + sizeof(TileRows) * slots_[index] + 8];
      if (index < pointers_.size()) {
        add(pointers_[index], row_step);
      } else {
        mov(rax, row_step);
        add(pointer_in_frame(index), rax);
      }
    }
    jmp(row);
    L(done);
    mov(rsp, rbp);
    for (auto reg = saved.rbegin(); reg != saved.rend(); ++reg) pop(*reg);
    vzeroupper();
    ret();

    L(setup);
    emit_frame();
    jmp(row);
  }

  void emit_frame() {
    mov(rbp, rsp);
    sub(rsp, static_cast<uint32_t>(spill_offset(most_spills_)));
    and_(rsp, static_cast<uint32_t>(-kVectorBytes));
    for (size_t index = 0; index < slots_.size(); ++index) {
      const bool is_in_register = index < pointers_.size();
      mov(is_in_register ? pointers_[index] : rax, ptr[rdi + sizeof(TileRows) * slots_[index]]);
      if (!is_in_register) mov(pointer_in_frame(index), rax);
    }
    // A mask is a window on two vectors of ones that are followed by two vectors of zeros.
    mov(r8, rdx);
    and_(r8, lanes_ - 1);
    neg(r8);
    lea(rax, ptr[rip + tail_table_]);
    for (int of_pair = -1; of_pair < (has_complex_ ? 2 : 0); ++of_pair) {
      if (of_pair == 0) add(r8, r8);
      vmovups(ymm15,
              ptr[rax + r8 * (kVectorBytes / lanes_) + (of_pair == 1 ? 3 : 2) * kVectorBytes]);
      vmovups(tail_mask(of_pair), ymm15);
    }
  }

  void emit_constants() {
    const auto lanes_of = [&](double value) -> uint64_t {
      if (is_double_) return std::bit_cast<uint64_t>(value);
      return std::bit_cast<uint32_t>(static_cast<float>(value)) * uint64_t{0x100000001};
    };
    const auto emit_vector = [&](uint64_t bits) {
      for (int copy = 0; copy < 4; ++copy) dq(bits);
    };
    const std::array<uint64_t, VectorOp::kConstantCount> words = {
        0, lanes_of(1), lanes_of(-0.0), UINT64_MAX,
        lanes_of(std::numeric_limits<double>::infinity())};
    align(kVectorBytes);
    for (size_t index = 0; index < words.size(); ++index) {
      L(constants_[index]);
      emit_vector(words[index]);
    }
    L(tail_table_);
    for (int index = 0; index < 4; ++index) emit_vector(index < 2 ? UINT64_MAX : 0);
  }

  void emit_loop(int vectors) {
    Xbyak::Label turn;
    Xbyak::Label test;
    jmp(test);
    align(32);
    L(turn);
    emit_turn(vectors, /*is_tail=*/false);
    add(r8, vectors * lanes_);
    L(test);
    lea(rax, ptr[r8 + vectors * lanes_]);
    cmp(rax, rdx);
    jbe(turn);
  }

  // Numbers and constants are the same for all the vectors of a turn.
  int value_of(int op, int vector) const {
    const bool is_shared = ops_[op].kind == Kind::kNumber || ops_[op].kind == Kind::kConstant;
    return op * vectors_ + (is_shared ? 0 : vector);
  }

  void emit_turn(int vectors, bool is_tail) {
    vectors_ = vectors;
    is_tail_ = is_tail;
    values_.assign(ops_.size() * vectors, {});
    held_.fill(-1);
    free_spills_.clear();
    spills_ = 0;
    slot_in_rax_ = -1;
    for (int position = static_cast<int>(values_.size()) - 1; position >= 0; --position) {
      for (const int operand : ops_[position / vectors].operands) {
        if (operand >= 0) values_[value_of(operand, position % vectors)].uses.push_back(position);
      }
    }
    if (has_complex_) lea(r15, ptr[r8 + r8]);
    for (const int slot : prefetches_) {
      for (int vector = 0; vector + 1 < vectors; vector += 2) {
        prefetcht0(element(slot, vector, kVectorBytes / lanes_));
      }
    }
    for (int position = 0; position < std::ssize(values_); ++position) {
      if (!is_tail) prefetch_pair(ops_[position / vectors], position % vectors);
      if (!ops_[position / vectors].is_in_memory()) emit_operation(position);
    }
  }

  // A loop on complex numbers is long, and often has more arrays than the processor follows. So it
  // prefetches each of them where it uses it, in place of the segment's own prefetches.
  void prefetch_pair(const VectorOp& op, int vector) {
    if (op.of_pair != 0) return;
    const Xbyak::Address later = element(op.detail, vector + kPairsAhead, kVectorBytes / lanes_, 0);
    op.is_store() ? prefetchw(later) : prefetcht0(later);
  }

  Xbyak::Address element(int slot, int vector, int item, int of_pair = -1) {
    const size_t index = std::ranges::find(slots_, slot) - slots_.begin();
    const bool is_in_register = index < pointers_.size();
    if (!is_in_register && std::exchange(slot_in_rax_, slot) != slot)
      mov(rax, pointer_in_frame(index));
    const Xbyak::Reg64 row = is_in_register ? pointers_[index] : rax;
    if (of_pair >= 0) return ptr[row + r15 * item + (2 * vector + of_pair) * kVectorBytes];
    return ptr[row + r8 * item + vector * lanes_ * item];
  }

  Xbyak::Address address_of(int value) {
    const VectorOp& op = ops_[value / vectors_];
    if (op.kind == Kind::kNumber) return ptr[rcx + sizeof(NumberLanes) * op.detail];
    if (op.kind == Kind::kConstant) return ptr[rip + constants_[op.detail]];
    if (!op.is_in_memory()) return ptr[rsp + spill_offset(values_[value].spill)];
    return element(op.detail, value % vectors_, op.kind == Kind::kInput ? kVectorBytes / lanes_ : 1,
                   op.of_pair);
  }

  // Frees a register if none is free. It takes the one whose value is needed last.
  int take_register() {
    const auto next_use = [&](int held) {
      return held < 0 ? INT32_MAX : values_[held].uses.back();
    };
    const auto reg =
        static_cast<int>(std::ranges::max_element(held_, {}, next_use) - held_.begin());
    const int evicted = std::exchange(held_[reg], -1);
    if (evicted < 0) return reg;
    Value& value = values_[evicted];
    value.reg = -1;
    if (ops_[evicted / vectors_].is_in_memory() || value.spill >= 0) return reg;
    value.spill = free_spills_.empty() ? spills_++ : free_spills_.back();
    if (!free_spills_.empty()) free_spills_.pop_back();
    most_spills_ = std::max(most_spills_, spills_);
    vmovups(address_of(evicted), Ymm(reg));
    return reg;
  }

  Ymm assign_register(int value) {
    const int reg = take_register();
    held_[reg] = value;
    values_[value].reg = reg;
    return Ymm(reg);
  }

  Ymm in_register(int value) {
    if (values_[value].reg >= 0) return Ymm(values_[value].reg);
    const Ymm reg = assign_register(value);
    const Kind kind = ops_[value / vectors_].kind;
    const Xbyak::Address address = address_of(value);
    if (kind == Kind::kBoolInput) {
      const Xbyak::Address zero = ptr[rip + constants_[VectorOp::kZero]];
      is_double_ ? vpmovzxbq(reg, address) : vpmovzxbd(reg, address);
      is_double_ ? vpcmpgtq(reg, reg, zero) : vpcmpgtd(reg, reg, zero);
    } else if (kind == Kind::kInput && is_tail_) {
      vmovups(ymm15, tail_mask(ops_[value / vectors_].of_pair));
      vmaskmovps(reg, ymm15, address);
    } else {
      vmovups(reg, address);
    }
    return reg;
  }

  // A value that is used again is loaded if there is room for it.
  bool stays_in_memory(int value) const {
    const Kind kind = ops_[value / vectors_].kind;
    if (values_[value].reg >= 0 || kind == Kind::kBoolInput || (kind == Kind::kInput && is_tail_))
      return false;
    return values_[value].uses.size() == 1 || std::ranges::count(held_, -1) < 2;
  }

  void finish_use(int index) {
    Value& value = values_[index];
    value.uses.pop_back();
    if (!value.uses.empty()) return;
    if (value.reg >= 0) held_[value.reg] = -1;
    if (value.spill >= 0) free_spills_.push_back(value.spill);
  }

  void emit_operation(int position) {
    const VectorOp& op = ops_[position / vectors_];
    const int vector = position % vectors_;
    std::array<int, 3> in = op.operands;
    for (int& operand : in) operand = operand < 0 ? -1 : value_of(operand, vector);
    if (op.is_store()) {
      emit_store(op, vector, in_register(in[0]));
      return finish_use(in[0]);
    }
    if (is_commutative(op.kind) && values_[in[0]].reg < 0) std::swap(in[0], in[1]);
    // Only the second operand, or the only one, can come from memory.
    const int flexible = in[1] < 0 ? in[0] : in[1];
    const Ymm first = in[1] < 0 ? ymm15 : in_register(in[0]);
    const Ymm third = in[2] < 0 ? ymm15 : in_register(in[2]);
    const bool is_from_memory = stays_in_memory(flexible);
    const Ymm second = is_from_memory ? ymm15 : in_register(flexible);
    // A value that is read from memory keeps its place there until the result has a register.
    for (const int operand : in) {
      if (operand >= 0 && !(is_from_memory && operand == flexible)) finish_use(operand);
    }
    const Ymm result = assign_register(position);
    if (is_from_memory) {
      emit_instruction(op, result, first, address_of(flexible), third);
      finish_use(flexible);
    } else {
      emit_instruction(op, result, first, second, third);
    }
    if (values_[position].uses.empty()) held_[result.getIdx()] = -1;
  }

  void emit_store(const VectorOp& op, int vector, const Ymm& value) {
    if (op.kind == Kind::kStore) {
      const Xbyak::Address address = element(op.detail, vector, kVectorBytes / lanes_, op.of_pair);
      if (!is_tail_) return vmovups(address, value);
      vmovups(ymm15, tail_mask(op.of_pair));
      return vmaskmovps(address, ymm15, value);
    }
    vextracti128(xmm15, value, 1);
    vpackssdw(xmm15, Xbyak::Xmm(value.getIdx()), xmm15);
    if (is_double_) vpackssdw(xmm15, xmm15, xmm15);
    vpacksswb(xmm15, xmm15, xmm15);
    vpabsb(xmm15, xmm15);
    const Xbyak::Address address = element(op.detail, vector, 1);
    is_double_ ? vmovd(address, xmm15) : vmovq(address, xmm15);
  }

  void emit_instruction(const VectorOp& op, const Ymm& to, const Ymm& a, const Xbyak::Operand& b,
                        const Ymm& c) {
    const auto detail = static_cast<uint8_t>(op.detail);
    switch (op.kind) {
      case Kind::kSqrt:
        return is_double_ ? vsqrtpd(to, b) : vsqrtps(to, b);
      case Kind::kRound:
        return is_double_ ? vroundpd(to, b, detail) : vroundps(to, b, detail);
      case Kind::kAdd:
        return is_double_ ? vaddpd(to, a, b) : vaddps(to, a, b);
      case Kind::kSubtract:
        return is_double_ ? vsubpd(to, a, b) : vsubps(to, a, b);
      case Kind::kMultiply:
        return is_double_ ? vmulpd(to, a, b) : vmulps(to, a, b);
      case Kind::kDivide:
        return is_double_ ? vdivpd(to, a, b) : vdivps(to, a, b);
      case Kind::kMin:
        return is_double_ ? vminpd(to, a, b) : vminps(to, a, b);
      case Kind::kMax:
        return is_double_ ? vmaxpd(to, a, b) : vmaxps(to, a, b);
      case Kind::kAnd:
        return vandps(to, a, b);
      case Kind::kAndNot:
        return vandnps(to, a, b);
      case Kind::kOr:
        return vorps(to, a, b);
      case Kind::kXor:
        return vxorps(to, a, b);
      case Kind::kCompare:
        return is_double_ ? vcmppd(to, a, b, detail) : vcmpps(to, a, b, detail);
      case Kind::kHalves:
        return vperm2f128(to, a, b, detail == 0 ? 0x20 : 0x31);
      case Kind::kSeparate:
      case Kind::kInterleave:
        if (is_double_) return detail == 0 ? vunpcklpd(to, a, b) : vunpckhpd(to, a, b);
        if (op.kind == Kind::kSeparate) return vshufps(to, a, b, detail == 0 ? 0x88 : 0xdd);
        return detail == 0 ? vunpcklps(to, a, b) : vunpckhps(to, a, b);
      default:
        return vblendvps(to, a, b, c);
    }
  }

  std::vector<VectorOp> ops_;
  std::vector<int> prefetches_;
  bool is_double_;
  bool has_complex_ = false;
  int lanes_;
  std::vector<int> slots_;
  // These registers point to the first slots. The pointers to the others are in the frame.
  std::vector<Xbyak::Reg64> pointers_ = {rbx, r9, r10, r11, r12, r13, r14, r15};
  std::array<Xbyak::Label, VectorOp::kConstantCount> constants_;
  Xbyak::Label tail_table_;
  int most_spills_ = 0;

  // The remaining members describe the turn that is being emitted.
  int vectors_ = 1;
  bool is_tail_ = false;
  std::vector<Value> values_;
  std::array<int, kRegisters> held_ = {};
  std::vector<int> free_spills_;
  int spills_ = 0;
  int slot_in_rax_ = -1;
};

}  // namespace

bool has_machine_code() { return __builtin_cpu_supports("avx2"); }

std::unique_ptr<MachineCode> generate_machine_code(const FusedProgram& program,
                                                   const Segment& segment,
                                                   std::span<const int> slots) {
  try {
    auto code = std::make_unique<Avx2Loop>(to_vector_code(program, segment, slots), segment);
    return code->make_executable() ? std::move(code) : nullptr;
  } catch (const Xbyak::Error& error) {
    if (static_cast<int>(error) != Xbyak::ERR_CANT_ALLOC) throw;
    return nullptr;
  }
}

}  // namespace shardtensor::internal::cpu

#else

namespace shardtensor::internal::cpu {

bool has_machine_code() { return false; }

std::unique_ptr<MachineCode> generate_machine_code(const FusedProgram& /*program*/,
                                                   const Segment& /*segment*/,
                                                   std::span<const int> /*slots*/) {
  return nullptr;
}

}  // namespace shardtensor::internal::cpu

#endif
