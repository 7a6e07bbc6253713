#include "shardtensor/ops/elementwise/pointwise.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor {
namespace internal {
namespace {

using Tensors = absl::InlinedVector<ShardTensor, kMostOperands + 1>;

DType dtype_for(const Pointwise& op, std::span<const Operand* const> operands) {
  DType dtype = result_type(operands.subspan(op.function == Function::kWhere ? 1 : 0));
  if (is_inexact(dtype)) return dtype;
  if (op.exact == Exact::kBoolAsInt8) return std::max(dtype, DType::kInt8);
  if (op.exact == Exact::kNarrowestFloat) return promote_types(dtype, DType::kFloat16);
  if (op.exact == Exact::kFloat64) return DType::kFloat64;
  for (const Operand* operand : operands) {
    const Scalar* number = operand->number();
    if (op.exact != Exact::kCompared || number == nullptr) continue;
    // A double tells apart the ranges of all the integer types.
    const auto value = number->to<double>("");
    const auto bits =
        static_cast<double>(8 * item_size(dtype) - (kind_of(dtype) == Kind::kSigned ? 1 : 0));
    if (value < 0 && kind_of(dtype) != Kind::kSigned) dtype = promote_types(dtype, DType::kInt64);
    if (value >= 0x1p63 && number->dtype() == DType::kUInt64)
      dtype = promote_types(dtype, DType::kUInt64);
    if (bits < 63 && std::abs(value) >= std::exp2(bits))
      dtype = promote_types(dtype, DType::kInt64);
  }
  return dtype;
}

// A floating-point dtype takes any number, as NumPy's does, if only as an infinity.
Scalar number_as(const Scalar& number, DType dtype) {
  if (!is_inexact(dtype) && dtype != DType::kBool) return number.to(dtype, operation());
  if (number.dtype() == dtype) return number;
  std::array<double, 2> bytes = {};
  const auto at = [](const void* data) {
    return Tile::Side{static_cast<std::byte*>(const_cast<void*>(data)), 0, 0};
  };
  Converter(dtype, number.dtype())({1, 1, at(bytes.data()), at(number.data())});
  return {dtype, bytes.data()};
}

void check_target(const ShardTensor& target, const Shape& shape, DType dtype) {
  if (!broadcasts_to(shape, target.shape())) {
    throw_invalid_argument("a value of shape %s cannot be stored in one of shape %s",
                           to_string(shape), to_string(target.shape()));
  }
  if (!is_storable(dtype, target.dtype())) {
    throw_invalid_argument("a %s value cannot be stored as %s without astype", to_string(dtype),
                           to_string(target.dtype()));
  }
  require_writable(operation(), target);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.raw_data() == b.raw_data() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

// Whether a derivative rounds no intermediate, so that for halves it needs no wider dtype. The
// gradient of an operand that was broadcast is an intermediate of its sum.
bool is_rounded_once(Function function, bool is_broadcast) {
  using enum Function;
  constexpr std::array kChoices = {kAbs, kSign, kMinimum, kMaximum, kClip, kWhere};
  constexpr std::array kSingleSteps = {kMultiply, kExp, kLog};
  return std::ranges::count(kChoices, function) != 0 ||
         (!is_broadcast && std::ranges::count(kSingleSteps, function) != 0);
}

// One call of an operator.
class Application {
 public:
  Application(const Pointwise& op, std::span<const Operand* const> operands,
              std::span<const ShardTensor> tensors)
      : op_(op), operands_(operands), tensors_(tensors), dtype_(dtype_for(op, operands)) {
    if (!is_defined_for(op.function, kind_of(dtype_)))
      throw_invalid_argument("it is not defined for %s", to_string(dtype_));
  }

  DType result_dtype() const { return is_predicate(op_.function) ? DType::kBool : dtype_; }

  ShardSpec result_spec() const {
    const auto has_dtype = [&](const ShardTensor& tensor) { return tensor.dtype() == dtype_; };
    return common_spec(tensors_, op_.is_linear && !is_half(dtype_) &&
                                     tensors_.size() == operands_.size() &&
                                     std::ranges::all_of(tensors_, has_dtype));
  }

  void run_into(const ShardTensor& result, bool may_alias) const {
    std::array<std::optional<Tensor>, kMostOperands> held;
    absl::InlinedVector<Argument, kMostOperands> arguments;
    const ShardTensor* tensor = tensors_.data();
    for (size_t index = 0; index < operands_.size(); ++index) {
      if (const Scalar* number = operands_[index]->number()) {
        arguments.emplace_back(number_as(*number, dtype_of_operand(index)));
        continue;
      }
      const ShardTensor& x = *tensor++;
      const Tensor* part = x.spec() == result.spec()
                               ? &x.local()
                               : &held[index].emplace(local_for(x, result.spec()));
      if (may_alias && !is_same_view(*part, result.local()) &&
          may_overlap(part->region(), result.local().region())) {
        part = &held[index].emplace(part->clone());
      }
      arguments.emplace_back(*part);
    }
    apply(op_.function, dtype_, result.local(), arguments);
  }

  // What is about to be overwritten through `out` is saved as a copy.
  void record_gradient(const ShardTensor& result, const ShardTensor& out) const {
    if (op_.derivative == nullptr || !is_inexact(dtype_) || !needs_gradient(tensors_)) return;
    std::array<ShardTensor, kMostOperands> inputs;
    std::array<std::optional<Scalar>, kMostOperands> numbers;
    int keeps = 0;
    const ShardTensor* tensor = tensors_.data();
    for (size_t index = 0; index < operands_.size(); ++index) {
      if (const Scalar* number = operands_[index]->number()) {
        numbers[index] = number_as(*number, dtype_of_operand(index));
      } else {
        inputs[index] = *tensor++;
        if (needs_gradient(inputs[index])) keeps |= op_.keeps[index];
      }
    }
    std::array<ShardTensor, kMostOperands + 1> saved;
    for (size_t index = 0; index < saved.size(); ++index) {
      const ShardTensor& value = index < inputs.size() ? inputs[index] : result;
      if ((keeps >> index & 1) == 0 || !value.defined()) continue;
      const bool is_doomed =
          out.defined() && &value.state(op_.name).storage() == &out.state(op_.name).storage();
      saved[index] = is_doomed ? copy_under(value, value.spec(), value.dtype()) : value;
    }
    record(result, {inputs[0], inputs[1], inputs[2]}, {saved[0], saved[1], saved[2], saved[3]},
           [op = op_, dtype = dtype_, numbers, keeps](const BackwardContext& from, int input) {
             const bool is_broadcast = from.spec_of(input).shape() != from.gradient().shape();
             const DType working =
                 is_rounded_once(op.function, is_broadcast) ? dtype : at_least_single(dtype);
             const auto operand = [&](int index) {
               if (index < kMostOperands && (keeps >> index & 1) != 0 && numbers[index])
                 return on_mesh(op.name,
                                op.function == Function::kWhere
                                    ? *numbers[index]
                                    : number_as(*numbers[index], working),
                                from.gradient().mesh());
               const ShardTensor& value = from.saved[index];
               return !value.defined() || op.function == Function::kWhere
                          ? value
                          : converted_to(value, working);
             };
             return op.derivative(
                 {operand(0), operand(1), operand(2), operand(3), from.gradient(), input});
           });
  }

 private:
  DType dtype_of_operand(size_t index) const {
    return op_.function == Function::kWhere && index == 0 ? DType::kBool : dtype_;
  }

  const Pointwise& op_;
  std::span<const Operand* const> operands_;
  std::span<const ShardTensor> tensors_;
  DType dtype_;
};

// The result, if the operands are numbers and tensors of one inexact dtype and spec, with nothing
// to record. A small operator would otherwise spend most of its time on finding that out.
ShardTensor run_if_plain(const Pointwise& op, std::span<const Operand* const> operands) {
  const TensorState* model = nullptr;
  for (const Operand* operand : operands) {
    if (const Scalar* number = operand->number(); number != nullptr && !is_complex(number->dtype()))
      continue;
    const ShardTensor* tensor = operand->sharded();
    if (tensor == nullptr || !tensor->defined()) return {};
    const TensorState& state = tensor->state(op.name);
    if (state.origin.node != nullptr || state.view_of != nullptr) return {};
    if (model != nullptr &&
        (state.local.dtype() != model->local.dtype() || state.spec != model->spec))
      return {};
    model = &state;
  }
  if (model == nullptr || op.function == Function::kWhere) return {};
  const DType dtype = model->local.dtype();
  const MeshState& mesh = model->mesh();
  const WorldState& world = mesh.world.state();
  if (!is_inexact(dtype) || !is_defined_for(op.function, kind_of(dtype)) ||
      has_partial(model->spec) || world.trace() != nullptr ||
      SavedTensorHooks::current() != nullptr)
    return {};

  const ScopedValue call(thread_context.call_name,
                         thread_context.call_name != nullptr ? thread_context.call_name : op.name);
  absl::InlinedVector<Argument, kMostOperands> arguments;
  for (const Operand* operand : operands) {
    const Scalar* number = operand->number();
    number != nullptr ? arguments.emplace_back(number_as(*number, dtype))
                      : arguments.emplace_back(operand->sharded()->local());
  }
  auto result = std::make_shared<TensorState>(
      model->spec, allocate_local(op.name, mesh.members.get(), model->local.shape(),
                                  is_predicate(op.function) ? DType::kBool : dtype, mesh.device));
  thread_context.kernel_cores = world.cores();
  apply(op.function, dtype, result->local, arguments);
  return ShardTensor(std::move(result));
}

}  // namespace

ShardTensor Pointwise::operator()(std::initializer_list<const Operand*> operands,
                                  const ShardTensor& out) const {
  if (ShardTensor result = out.defined() ? ShardTensor() : run_if_plain(*this, operands);
      result.defined())
    return result;
  Tensors tensors;
  for (const Operand* operand : operands) {
    if (const ShardTensor* tensor = operand->sharded()) tensors.push_back(*tensor);
    if (operand->plain() != nullptr)
      tensors.push_back(
          on_mesh(name, *operand, out.defined() ? out.mesh() : mesh_among(name, operands)));
  }
  if (tensors.empty()) mesh_among(name, operands);
  const size_t count = tensors.size();
  if (out.defined()) tensors.push_back(out);
  const OperatorCall call(name, tensors);
  const Application application(*this, operands, std::span(tensors).first(count));
  const ShardSpec spec = application.result_spec();
  if (out.defined()) {
    check_target(out, spec.shape(), application.result_dtype());
    if (out.dtype() == application.result_dtype() && !has_partial(out.spec()) &&
        !needs_gradient(tensors)) {
      out.state(name).storage().begin_write(call.name());
      application.run_into(out, /*may_alias=*/true);
      return out;
    }
  }
  ShardTensor result = allocate(call.name(), spec, application.result_dtype());
  application.run_into(result, /*may_alias=*/false);
  application.record_gradient(result, out);
  return out.defined() ? assign(out, result) : result;
}

const ShardTensor& checked_temporary(const char* operation, const ShardTensor& target) {
  const char* const maker = target.state(operation).gathered_by;
  if (maker == nullptr || target.shared_state().use_count() > 1) return target;
  fail_argument(
      "%s: the target is a temporary copy that %s made, so this write would not reach its source; "
      "for x[mask] = value use where(mask, value, x, x), and for x[index] += value use index_add "
      "with x as out",
      operation, maker);
}

}  // namespace internal

ShardTensor assign(ShardTensor&& target, const Operand& value) {
  return assign(internal::checked_temporary("assign", target), value);
}

ShardTensor assign(const ShardTensor& target, const Operand& value) {
  using namespace internal;
  const DeviceMesh& mesh = target.state("assign").spec.mesh();
  const Scalar* number = value.number();
  const bool converts = number != nullptr && is_storable(number->dtype(), target.dtype());
  const std::array tensors = {
      target,
      on_mesh("assign", converts ? Operand(number->to(target.dtype(), "assign")) : value, mesh)};
  const OperatorCall call("assign", tensors);
  const ShardTensor& source = tensors[1];
  check_target(target, source.shape(), source.dtype());
  if (needs_gradient(source) && target.state(call.name()).is_view_under_no_grad) {
    throw_invalid_argument(
        "the target is a view that was made under no_grad, so its base would lose the value's "
        "gradient");
  }
  const GradEdge origin = is_recording() ? grad_edge_of(source) : GradEdge();
  write(target, source);
  record_write(call.name(), target, origin);
  return target;
}

}  // namespace shardtensor
