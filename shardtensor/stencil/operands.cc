#include "shardtensor/stencil/operands.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

void check_operands(const char* operation, DType dtype, const ShardTensor& out,
                    std::span<const ShardTensor* const> inputs) {
  const auto check = [&](const ShardTensor& tensor) {
    if (tensor.state(operation).local.dtype() != dtype) {
      fail_argument(
          "%s: it is called for %s, but got %s; make its type argument and every "
          "field's dtype the same",
          operation, to_string(dtype), to_string(tensor));
    }
    refuse_gradient(operation, tensor);
    if (SavedTensorHooks* hooks = thread_context.saved_tensor_hooks) hooks->see(tensor);
    if (tensor.device().type != out.device().type) {
      fail_argument(
          "%s: the output is on %s and an input on %s; redistribute it to the output's mesh first",
          operation, to_string(out.device()), to_string(tensor.device()));
    }
    if (tensor.shape() != out.shape()) {
      fail_argument("%s: the output has shape %s and an input has shape %s; make them equal",
                    operation, to_string(out.shape()), to_string(tensor.shape()));
    }
  };
  check(out);
  for (const ShardTensor* input : inputs) check(*input);
  if (std::ranges::any_of(out.placements(), &Placement::is_partial)) {
    fail_argument(
        "%s: the output is placed %s, and would be counted once per term; give it Shard "
        "or Replicate placements",
        operation, to_string(out.placements()));
  }
}

RowKernel kernel_for(const char* operation, const Kernels& kernels, const ShardTensor& out) {
  if (out.device().is_cpu()) return kernels.on_cpu;
  if (!kernels.on_gpu) {
    fail_argument(
        "%s: the function runs on the CPU only, but the mesh is on %s; pass a lambda marked "
        "SHARDTENSOR_FN, in a file that includes <shardtensor/cuda.h> and is compiled with nvcc "
        "--extended-lambda",
        operation, to_string(out.device()));
  }
  return *kernels.on_gpu;
}

void note_lineage_of_write(const ShardTensor& out, std::span<const ShardTensor* const> inputs,
                           uint64_t function_hash) {
  Hash lineage = Hash().add(function_hash);
  for (const ShardTensor* input : inputs) {
    if (input->mesh() == out.mesh()) lineage.add(lineage_of(*input));
  }
  out.shared_state()->lineage.note_write(lineage.value());
}

Locals locals_of(const ShardTensor& out, const KernelInputs& inputs) {
  Locals locals = {&out.local()};
  for (const ShardTensor& input : inputs) locals.push_back(&input.local());
  return locals;
}

}  // namespace shardtensor::internal
