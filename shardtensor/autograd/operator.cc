#include "shardtensor/autograd/operator.h"

#include <mutex>
#include <set>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Graphs and transports keep the names of calls.
const char* lasting(const std::string& name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return names.insert(name.empty() ? "Operator" : name).first->c_str();
}

}  // namespace

ShardTensor Operator::operator()(const Operands& inputs) const {
  const char* label = lasting(name);
  const std::vector<ShardTensor> given = on_one_mesh(label, inputs);
  const OperatorCall call(label, given);
  if (!compute) throw_invalid_argument("the operator has no compute function");
  std::vector<ShardTensor> tensors;
  for (const ShardTensor& tensor : given) {
    if (!gradient) refuse_gradient(label, tensor);
    tensors.push_back(dtype ? tensor : converted_to(tensor, result_type(given)));
  }
  Arranged arranged = arrange(rule, tensors);
  const ShardTensor result = allocate(label, arranged.output, dtype.value_or(result_type(given)));
  if (result.mesh().is_member()) {
    for (Tensor& part : arranged.inputs) part = contiguous(part);
    run_programs_code(result.mesh(), [&] { compute(arranged.inputs, result.local()); });
  }
  record_all(label, {&result, 1}, tensors, tensors,
             [adjoint = gradient](const BackwardContext& from) {
               std::vector<ShardTensor> gradients = [&] {
                 // Other nodes may share it, and it may repeat elements in memory.
                 const ShardTensor own =
                     copy_under(from.gradient(), from.gradient().spec(), from.gradient().dtype());
                 const OperatorCall::Pause pause;
                 return adjoint(from.saved, own);
               }();
               if (gradients.size() != from.saved.size())
                 throw_invalid_argument("its gradient function returned %d tensors for %d inputs",
                                        gradients.size(), from.saved.size());
               return gradients;
             });
  return result;
}

}  // namespace shardtensor
