#include "shardtensor/nn/collate.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

constexpr const char* kCollating = "collate_balanced";

// Each batch takes all that fit under `cap`, but leaves a sample for each one after it.
std::vector<int64_t> greedy_counts(const std::vector<int64_t>& sizes, int64_t batches,
                                   int64_t cap) {
  std::vector<int64_t> counts;
  int64_t load = 0;
  int64_t left = std::ssize(sizes);
  for (const int64_t size : sizes) {
    if (counts.empty() || size > cap - load || left == batches - std::ssize(counts)) {
      counts.push_back(0);
      load = 0;
    }
    ++counts.back();
    load += size;
    --left;
  }
  return counts;
}

Value as_one(const Sample& sample) {
  return List{sample.inputs.positional, sample.inputs.named, sample.targets};
}

Tensor with_rows(const Value& value) {
  if (value.kind() == Value::Kind::kPlain)
    return value.plain().ndim() > 0 ? value.plain() : unsqueezed(value.plain(), 0);
  Tensor number = Tensor::empty({1}, value.scalar().dtype());
  number.fill(value.scalar());
  return number;
}

// Describes in words all that the samples have to agree on.
std::string outline_of(const Value& value) {
  using enum Value::Kind;
  std::string text;
  if (value.kind() == kList) {
    for (const Value& entry : value.list()) text += (text.empty() ? "" : ", ") + outline_of(entry);
    return "[" + text + "]";
  }
  if (value.kind() == kMap) {
    for (const auto& [key, entry] : value.map())
      text += (text.empty() ? "" : ", ") + key + ": " + outline_of(entry);
    return "{" + text + "}";
  }
  if (value.kind() == kTensor || (value.kind() == kPlain && !value.plain().defined()))
    fail_argument("%s: a sample has a ShardTensor, or an undefined Tensor; give Tensors",
                  kCollating);
  if (value.kind() != kPlain)
    return value.kind() == kNone ? "nothing" : value.kind() == kText ? "text" : "number";
  const Tensor rows = with_rows(value);
  return to_string(rows.dtype()) + " rows of " + to_string(without_dim(rows.shape(), 0));
}

int64_t rows_of(const Sample& sample, const CollateOptions& options) {
  if (!options.rows_from.empty()) return with_rows(sample.inputs[options.rows_from]).shape()[0];
  std::vector<int64_t> counts;
  const auto count = [&](const Value& tensor) {
    if (!tensor.is_unsplit() && tensor.plain().ndim() > 0)
      counts.push_back(tensor.plain().shape()[0]);
    return tensor;
  };
  map_tensors(sample.inputs.positional, count);
  if (!counts.empty()) return counts[0];
  for (const auto& [name, input] : sample.inputs.named) {
    if (std::ranges::count(options.row_numbers, name) == 0) map_tensors(input, count);
  }
  const bool needs_rows =
      !sample.size || !options.row_numbers.empty() || !options.sample_of_row.empty();
  if (needs_rows && std::ranges::adjacent_find(counts, std::not_equal_to()) != counts.end())
    fail_argument(
        "%s: a sample's named inputs have from %d to %d rows; say which counts with rows_from",
        kCollating, std::ranges::min(counts), std::ranges::max(counts));
  return counts.empty() ? 1 : counts[0];
}

Tensor joined_rows(const List& values) {
  const Tensor first = with_rows(values[0]);
  int64_t count = 0;
  DType dtype = first.dtype();
  for (const Value& value : values) {
    count += with_rows(value).shape()[0];
    dtype = promote_types(dtype, with_rows(value).dtype());
  }
  Tensor all = Tensor::empty(with_extent(first.shape(), 0, count), dtype, first.device());
  count = 0;
  for (const Value& value : values) {
    const Tensor rows = as_dtype(with_rows(value), dtype);
    all.slice(0, count, count + rows.shape()[0]).copy_from(rows);
    count += rows.shape()[0];
  }
  return all;
}

Value merged(const List& values) {
  using enum Value::Kind;
  const Value& first = values[0];
  if (first.is_unsplit()) return first;
  const auto merged_at = [&](const auto& place) {
    List entries;
    for (const Value& value : values) entries.push_back(value[place]);
    return merged(entries);
  };
  if (first.kind() == kList) {
    List list;
    while (list.size() < first.list().size()) list.push_back(merged_at(std::ssize(list)));
    return list;
  }
  if (first.kind() == kMap) {
    Map map;
    for (const auto& [key, entry] : first.map()) map[key] = merged_at(key);
    return map;
  }
  return first.kind() == kNone   ? first
         : first.kind() == kText ? Value(values)
                                 : Value(joined_rows(values));
}

// Returns the sample as it stands in a batch that has `index` samples and `offset` rows before it.
Sample placed_in_batch(Sample sample, int64_t index, int64_t offset,
                       const CollateOptions& options) {
  const int64_t rows = rows_of(sample, options);
  for (const std::string& name : options.row_numbers) {
    const Tensor numbers = sample.inputs[name].plain();
    if (is_inexact(numbers.dtype()))
      fail_argument("%s: \"%s\" is %s; row numbers are integers", kCollating, name,
                    to_string(numbers));
    for (const int64_t row : numbers.astype(DType::kInt64).to_vector<int64_t>()) {
      if (row < 0 || row >= rows)
        fail_argument("%s: \"%s\" has the number %d, in a sample of %d rows", kCollating, name, row,
                      rows);
    }
    sample.inputs.named[name] = applied(Function::kAdd, DType::kInt64, {numbers, offset});
  }
  if (options.sample_of_row.empty()) return sample;
  if (!sample.inputs.named
           .emplace(options.sample_of_row, from_vector(std::vector(rows, index), {rows}))
           .second)
    fail_argument("%s: there is an input \"%s\" already; choose another name for sample_of_row",
                  kCollating, options.sample_of_row);
  return sample;
}

}  // namespace

std::vector<int64_t> balanced_counts(const std::vector<int64_t>& sizes, int64_t devices) {
  if (devices < 1) fail_argument("balanced_counts: got %d devices; give at least 1", devices);
  int64_t low = 0;
  int64_t high = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_add_overflow(high, size, &high))
      fail_argument(
          "balanced_counts: got the size %d; sizes are 0 or more, and their sum fits int64", size);
    low = std::max(low, size);
  }
  const int64_t batches = std::min(devices, std::ssize(sizes));
  while (low < high) {
    const int64_t cap = low + (high - low) / 2;
    std::ssize(greedy_counts(sizes, batches, cap)) <= batches ? high = cap : low = cap + 1;
  }
  return greedy_counts(sizes, batches, low);
}

std::vector<Batch> collate_balanced(const std::vector<Sample>& samples, int64_t devices,
                                    const CollateOptions& options) {
  const std::string outline = samples.empty() ? "" : outline_of(as_one(samples[0]));
  std::vector<int64_t> sizes;
  for (const Sample& sample : samples) {
    if (const std::string own = outline_of(as_one(sample)); own != outline) {
      fail_argument(
          "%s: the positional inputs, named inputs and targets of sample %d are %s, and those of "
          "sample 0 are %s; make them alike",
          kCollating, sizes.size(), own, outline);
    }
    sizes.push_back(sample.size.value_or(rows_of(sample, options)));
  }
  std::vector<Batch> batches;
  auto next = samples.begin();
  for (const int64_t count : balanced_counts(sizes, devices)) {
    List members;
    for (int64_t offset = 0; std::ssize(members) < count; offset += rows_of(*next++, options))
      members.push_back(as_one(placed_in_batch(*next, std::ssize(members), offset, options)));
    const Value all = merged(members);
    batches.push_back({{all[0].list(), all[1].map()}, all[2]});
  }
  return batches;
}

}  // namespace shardtensor::nn
