#include "shardtensor/collectives/metadata.h"

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <new>
#include <numeric>
#include <optional>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/executor/group_collectives.h"

namespace shardtensor::internal {
namespace {

// Concatenates the members' bytes. Every member knows all the `lengths`.
std::string concatenate(ProcessGroup& group, const char* operation, std::string_view own,
                        const std::vector<int64_t>& lengths) {
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  // The rank's own bytes follow the result, in memory that can outlive a failed call.
  const auto storage = std::make_shared<Storage>(total + std::ssize(own));
  own.copy(reinterpret_cast<char*>(storage->data()) + total, own.size());
  const std::array<Region, 2> arrays = {
      Region{storage->data() + total, DType::kUInt8, {own.size()}, {1}, storage.get()},
      Region{storage->data(), DType::kUInt8, {total}, {1}, storage.get()}};
  const Signature signature = {.operation = operation, .is_metadata = true};
  if (std::ranges::count(lengths, lengths[0]) == std::ssize(lengths)) {
    all_gather(group, signature, arrays[0], arrays[1]);
  } else {
    execute(group, signature, plan_flat_all_gather(group.participants(), lengths), arrays);
  }
  return {reinterpret_cast<const char*>(storage->data()), static_cast<size_t>(total)};
}

}  // namespace

std::string gather_records(ProcessGroup& group, const char* operation, std::string_view record) {
  return concatenate(group, operation, record,
                     std::vector<int64_t>(group.size(), std::ssize(record)));
}

std::vector<std::string> gather_texts(ProcessGroup& group, const char* operation,
                                      std::string_view text) {
  const std::vector<int64_t> lengths = gather_values<int64_t>(group, operation, std::ssize(text));
  std::vector<std::string> texts(lengths.size());
  if (std::ranges::max(lengths) == 0) return texts;
  const std::string all = concatenate(group, operation, text, lengths);
  int64_t offset = 0;
  for (size_t member = 0; member < texts.size(); ++member) {
    texts[member] = all.substr(offset, lengths[member]);
    offset += lengths[member];
  }
  return texts;
}

Gather gather_on(ProcessGroup& group, const char* operation) {
  return
      [&group, operation](std::string_view text) { return gather_texts(group, operation, text); };
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc& error) {
    return {ErrorCode::kOutOfMemory, error.what()};
  } catch (const std::exception& error) {
    return {ErrorCode::kExternal, error.what()};
  } catch (...) {
    return {ErrorCode::kExternal, "an exception that is not a std::exception"};
  }
}

std::optional<Error> error_from(absl::FunctionRef<void()> fn) {
  try {
    fn();
    return std::nullopt;
  } catch (...) {
    return current_error();
  }
}

std::optional<Error> first_error(const Gather& gather, const std::optional<Error>& own) {
  const std::vector<std::string> reports =
      gather(own ? static_cast<char>(own->code()) + std::string(own->what()) : "");
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].empty()) continue;
    const std::string origin = reports.size() > 1 ? absl::StrFormat(" (on rank %d)", rank) : "";
    return Error(static_cast<ErrorCode>(reports[rank][0]), reports[rank].substr(1) + origin);
  }
  return std::nullopt;
}

void agree(const Gather& gather, absl::FunctionRef<void()> fn) {
  if (const std::optional<Error> error = first_error(gather, error_from(fn))) throw Error(*error);
}

}  // namespace shardtensor::internal
