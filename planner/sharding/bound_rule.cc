#include "shardtensor/planner/sharding/bound_rule.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <numeric>

namespace shardtensor::internal {
namespace {

constexpr int64_t kUnknown = -1;

bool has_dots(const std::string& letters) { return letters.find("...") != std::string::npos; }

// Returns how many of `ndim` dimensions the "..." in `letters` stands for.
int dims_in_dots(const std::string& letters, int ndim) {
  return ndim - static_cast<int>(letters.size()) + (has_dots(letters) ? 3 : 0);
}

}  // namespace

BoundRule::BoundRule(const ShardingRule& rule, std::span<const Layout* const> layouts) {
  if (rule.inputs_.size() != layouts.size()) {
    problem =
        absl::StrFormat("its rule is for %d inputs, not %d", rule.inputs_.size(), layouts.size());
    return;
  }
  for (size_t input = 0; input < layouts.size(); ++input) {
    const std::string& letters = rule.inputs_[input];
    const int dots_dims = dims_in_dots(letters, layouts[input]->ndim());
    if (dots_dims < 0 || (dots_dims > 0 && !has_dots(letters))) {
      problem = absl::StrFormat("input %d does not have the dimensions \"%s\"", input, letters);
      return;
    }
    broadcast_dims_ = std::max(broadcast_dims_, dots_dims);
  }
  factors.resize(broadcast_dims_);
  for (size_t input = 0; input < layouts.size(); ++input) {
    const std::string& letters = rule.inputs_[input];
    inputs.push_back(factors_of(letters, dims_in_dots(letters, layouts[input]->ndim())));
    if (problem) return;
    take_extents(inputs.back(), layouts[input]->shape());
  }
  for (size_t input = 0; input < layouts.size(); ++input) {
    for (int dim = 0; dim < layouts[input]->ndim(); ++dim) {
      int& factor = inputs[input][dim];
      if (factors[factor].extent != layouts[input]->shape()[dim]) factor = kBroadcast;
    }
  }
  output = factors_of(rule.output_, broadcast_dims_);
  take_options(rule);
}

std::vector<int> BoundRule::factors_of(const std::string& letters, int dots_dims) {
  std::vector<int> dims;
  const size_t dots = letters.find("...");
  for (size_t at = 0; at < letters.size(); ++at) {
    if (at == dots) {
      for (int dim = broadcast_dims_ - dots_dims; dim < broadcast_dims_; ++dim) dims.push_back(dim);
      at += 2;
      continue;
    }
    if (letters[at] == '.')
      problem = absl::StrFormat("its rule has a stray dot in \"%s\"", letters);
    if (letters_.find(letters[at]) == std::string::npos) {
      letters_ += letters[at];
      factors.push_back({kUnknown});
    }
    const int factor = broadcast_dims_ + static_cast<int>(letters_.find(letters[at]));
    // No mesh axis can cut two dimensions of one tensor.
    if (std::ranges::count(dims, factor) != 0) factors[factor].is_whole = true;
    dims.push_back(factor);
  }
  return dims;
}

void BoundRule::take_extents(const std::vector<int>& dims, const Shape& shape) {
  for (int dim = 0; dim < shape.size(); ++dim) {
    int64_t& extent = factors[dims[dim]].extent;
    const bool broadcasts = dims[dim] < broadcast_dims_;
    if (extent == (broadcasts ? 1 : kUnknown)) extent = shape[dim];
    if (extent == shape[dim] || (broadcasts && shape[dim] == 1)) continue;
    problem = broadcasts
                  ? absl::StrFormat("the extents %d and %d do not broadcast", extent, shape[dim])
                  : absl::StrFormat("the extents %d and %d have to be equal", extent, shape[dim]);
  }
}

void BoundRule::take_options(const ShardingRule& rule) {
  for (const auto& [letter, op] : rule.reduced_) {
    reduction = rule.reduced_.begin()->second;
    if (op != reduction) problem = "its rule has two kinds of reduction";
    if (letters_.find(letter) == std::string::npos ||
        rule.output_.find(letter) != std::string::npos) {
      problem = absl::StrFormat("its rule reduces '%c', which is not a letter of the inputs alone",
                                letter);
    }
  }
  for (int index = 0; index < std::ssize(factors); ++index) {
    Factor& factor = factors[index];
    const char letter = index < broadcast_dims_ ? '.' : letters_[index - broadcast_dims_];
    factor.reduces = rule.reduced_.contains(letter);
    factor.is_whole = factor.is_whole || factor.extent == kUnknown ||
                      rule.whole_.find(letter) != std::string::npos ||
                      (!factor.reduces && std::ranges::count(output, index) == 0);
    if (factor.extent == kUnknown && rule.extents_.contains(letter))
      factor.extent = rule.extents_.at(letter);
    if (factor.extent < 0) problem = absl::StrFormat("its rule gives '%c' no extent", letter);
  }
  if (reduction != ReduceOp::kSum) return;
  for (const int input : rule.linear_) {
    if (input < 0 || input >= std::ssize(inputs))
      problem = absl::StrFormat("its rule is linear in input %d, which it lacks", input);
    linear_sets.push_back({input});
  }
  if (rule.is_linear_in_all_) {
    std::vector<int>& all = linear_sets.emplace_back(inputs.size());
    std::iota(all.begin(), all.end(), 0);
  }
}

}  // namespace shardtensor::internal
