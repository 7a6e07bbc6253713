#include "shardtensor/ops/arguments.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "shardtensor/core/align.h"
#include "shardtensor/core/autocast.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/saved.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor {
namespace internal {
namespace {

int level_of(DType dtype) {
  const int kind = static_cast<int>(kind_of(dtype));
  return kind > static_cast<int>(Kind::kSigned) ? kind - 1 : kind;
}

// Returns the narrowest floating-point type that NumPy takes to hold a dtype, in bytes.
int64_t float_bytes(DType dtype) {
  return is_inexact(dtype) ? item_size(real_dtype(dtype))
                           : std::min<int64_t>(2 * item_size(dtype), 8);
}

DType with_number(DType dtype, DType number) {
  if (level_of(number) <= level_of(dtype)) return dtype;
  if (is_inexact(dtype)) return promote_types(dtype, DType::kComplex64);
  return is_inexact(number) ? widest(number) : DType::kInt64;
}

// Returns a hash of all the elements of a small tensor, or of an even sample of a large one.
// Reading those on a GPU would make the host wait, so there it is 0.
uint64_t lineage_of_values(const Tensor& tensor) {
  constexpr int64_t kMostSampled = 256;
  if (!tensor.device().is_cpu()) return 0;
  const Region region = tensor.region();
  const int64_t count = std::min(tensor.numel(), kMostSampled);
  const int64_t item = item_size(tensor.dtype());
  uint64_t sum = 0;
  for (int64_t sample = 0; sample < count; ++sample) {
    int64_t position = sample == count - 1 ? tensor.numel() - 1 : sample * (tensor.numel() / count);
    const std::byte* element = region.data;
    for (int dim = tensor.ndim() - 1; dim > 0; position /= tensor.shape()[dim--])
      element += position % tensor.shape()[dim] * tensor.strides()[dim] * item;
    if (tensor.ndim() > 0) element += position * tensor.strides()[0] * item;
    std::array<uint64_t, 2> words = {};
    std::memcpy(words.data(), element, item);
    sum += Hash().add(sample).add(words[0] + 3 * words[1]).value();
  }
  return sum;
}

}  // namespace

const DeviceMesh& mesh_among(const char* name, std::span<const Operand* const> operands) {
  for (const Operand* operand : operands) {
    if (const ShardTensor* tensor = operand->sharded()) return tensor->state(name).spec.mesh();
  }
  fail_argument("%s: got no ShardTensor, and so no mesh; pass at least one", name);
}

ShardTensor on_mesh(const char* name, const Operand& operand, const DeviceMesh& mesh) {
  if (const ShardTensor* tensor = operand.sharded()) return *tensor;
  if (const Scalar* number = operand.number()) {
    return with_lineage(full(replicated_spec(mesh, {}), *number), hash_of("number", *number));
  }
  const Tensor& plain = *operand.plain();
  if (!plain.defined()) {
    mesh.state().reject({ErrorCode::kInvalidArgument,
                         absl::StrFormat("%s: a Tensor operand is undefined on rank %d; it counts "
                                         "as replicated, so every rank passes it",
                                         name, mesh.world().rank())});
  }
  const ShardSpec spec = replicated_spec(mesh, plain.shape());
  if (!mesh.is_member()) return allocate(name, spec, plain.dtype());
  if (plain.device() != mesh.device()) {
    mesh.state().reject(
        {ErrorCode::kInvalidArgument,
         absl::StrFormat(
             "%s: a Tensor operand is on %s, but %s is on %s; move it with to(mesh.device())", name,
             to_string(plain.device()), to_string(mesh), to_string(mesh.device()))});
  }
  return with_lineage(wrap(spec, plain), lineage_of_values(plain));
}

std::vector<ShardTensor> on_one_mesh(const char* name, std::span<const Operand> operands) {
  std::vector<const Operand*> all;
  all.reserve(operands.size());
  for (const Operand& operand : operands) all.push_back(&operand);
  const DeviceMesh& mesh = mesh_among(name, all);
  std::vector<ShardTensor> tensors;
  tensors.reserve(operands.size());
  for (const Operand& operand : operands) {
    const Scalar* number = operand.number();
    tensors.push_back(on_mesh(
        name, number != nullptr ? Operand(number->to(result_type(all), name)) : operand, mesh));
  }
  autocast_operands(name, tensors);
  return tensors;
}

SomeOperands::SomeOperands(const char* name, std::vector<Operand> required,
                           const std::vector<std::optional<Operand>>& optional) {
  std::vector<bool> is_given(required.size(), true);
  for (const std::optional<Operand>& operand : optional) {
    is_given.push_back(operand && (operand->sharded() == nullptr || operand->sharded()->defined()));
    if (is_given.back()) required.push_back(*operand);
  }
  given = on_one_mesh(name, required);
  auto next = given.begin();
  for (const bool is_next : is_given) all.push_back(is_next ? *next++ : ShardTensor());
}

DType result_type(std::span<const Operand* const> operands) {
  std::optional<DType> strong;
  std::optional<DType> weak;
  for (const Operand* operand : operands) {
    const Scalar* number = operand->number();
    const ShardTensor* sharded = operand->sharded();
    if (sharded != nullptr && !sharded->defined()) continue;
    const DType dtype = number != nullptr    ? number->dtype()
                        : sharded != nullptr ? sharded->dtype()
                                             : operand->plain()->dtype();
    std::optional<DType>& so_far = number != nullptr ? weak : strong;
    if (!so_far || (number != nullptr && level_of(dtype) > level_of(*so_far))) so_far = dtype;
    if (number == nullptr || level_of(dtype) == level_of(*so_far))
      so_far = promote_types(*so_far, dtype);
  }
  if (!weak) return strong.value_or(DType::kBool);
  return !strong && is_inexact(*weak) ? *weak : with_number(strong.value_or(DType::kBool), *weak);
}

DType result_type(std::span<const ShardTensor> tensors) {
  DType dtype = DType::kBool;
  for (const ShardTensor& tensor : tensors) dtype = promote_types(dtype, tensor.dtype());
  return dtype;
}

DType real_result_type(std::span<const ShardTensor> tensors) {
  const DType dtype = inexact_dtype(result_type(tensors));
  if (is_complex(dtype)) throw_invalid_argument("it is not defined for %s", to_string(dtype));
  return dtype;
}

bool is_storable(DType from, DType to) { return level_of(from) <= level_of(to); }

std::vector<int> checked_dims(const Dims& dims, int ndim) {
  std::vector<int> checked(dims.is_all() ? ndim : 0);
  std::iota(checked.begin(), checked.end(), 0);
  for (const int given : dims.listed()) {
    const int dim = checked_dim(given, ndim);
    if (std::ranges::count(checked, dim) != 0)
      throw_invalid_argument("dimension %d is listed twice", dim);
    checked.push_back(dim);
  }
  return checked;
}

bool broadcasts_to(const Shape& shape, const Shape& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.begin(), shape.end(), target.end() - shape.size(),
                    [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; });
}

ShardTensor converted_to(const ShardTensor& x, DType dtype) {
  return x.dtype() == dtype ? x : as_conversion_of(x, astype(x, dtype));
}

ShardTensor conjugated(const ShardTensor& x) { return is_complex(x.dtype()) ? conj(x) : x; }

}  // namespace internal

DType promote_types(DType a, DType b) {
  using internal::Kind;
  if (a > b) std::swap(a, b);
  if (a == b || a == DType::kBool) return b;
  if (!internal::is_inexact(b)) {
    if (internal::kind_of(a) == internal::kind_of(b)) return b;
    if (b == DType::kUInt64) return DType::kFloat64;
    // The result is the signed type of twice the width.
    return std::max(a, static_cast<DType>(static_cast<int>(b) - static_cast<int>(DType::kUInt8) +
                                          static_cast<int>(DType::kInt16)));
  }
  const int64_t bytes = std::max(internal::float_bytes(a), internal::float_bytes(b));
  if (internal::kind_of(b) == Kind::kComplex) return bytes == 8 ? DType::kComplex128 : b;
  if (bytes == 8) return DType::kFloat64;
  return bytes == 2 && !internal::is_inexact(a) ? b : DType::kFloat32;
}

}  // namespace shardtensor
