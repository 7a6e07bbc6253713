#include "shardtensor/nn/load_state.h"

#include <absl/strings/str_join.h>

#include <set>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kLoading = "load_state_dict";

std::string names_only_in(const nn::StateDict& state, const nn::StateDict& other) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : state) {
    if (!other.contains(name)) names.push_back('"' + name + '"');
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace

void load_state(const nn::StateDict& own, const nn::StateDict& given,
                const nn::LoadOptions& options) {
  const std::string missing = names_only_in(own, given);
  const std::string unexpected = names_only_in(given, own);
  if (options.strict && !(missing + unexpected).empty()) {
    fail_argument(
        "%s: missing are [%s], and unexpected are [%s]; to load the rest, pass {.strict = false}",
        kLoading, missing, unexpected);
  }
  std::vector<std::pair<ShardTensor, ShardTensor>> copies;
  std::set<const Storage*> written;
  for (const auto& [name, target] : own) {
    const auto found = given.find(name);
    if (found == given.end()) continue;
    const ShardTensor& source = found->second;
    if (!source.defined() || source.shape() != target.shape() || source.dtype() != target.dtype()) {
      fail_argument("%s: \"%s\" is %s, and has to be %s of shape %s", kLoading, name,
                    to_string(source), to_string(target.dtype()), to_string(target.shape()));
    }
    copies.emplace_back(target, source);
    written.insert(&target.state(kLoading).storage());
  }
  const no_grad guard;
  for (auto& [target, source] : copies) {
    if (written.contains(&source.state(kLoading).storage())) source = clone(source);
  }
  for (const auto& [target, source] : copies)
    assign(target, redistribute_as(kLoading, source, target.spec()));
}

}  // namespace shardtensor::internal
