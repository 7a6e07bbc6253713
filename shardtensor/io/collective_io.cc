#include "shardtensor/io/collective_io.h"

#include <filesystem>

#include "shardtensor/base/util/file.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {

void CollectiveIo::attempt(absl::FunctionRef<void()> fn) {
  if (!error_) error_ = error_from([&] { with_error_subject(subject_, fn); });
}

void CollectiveIo::agree(absl::FunctionRef<void()> fn) {
  attempt(fn);
  if (const std::optional<Error> error = first_error(gather_on(*group_, operation_), error_))
    throw Error(*error);
}

void CollectiveIo::require_same(const std::string& text) const {
  const std::vector<uint64_t> hashes =
      gather_values(*group_, operation_, Hash().add_all(text).value());
  const auto other = std::ranges::find_if(hashes, [&](uint64_t hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return;
  const std::vector<std::string> texts = gather_texts(*group_, operation_, text);
  const std::string& theirs = texts[other - hashes.begin()];
  // The message quotes both texts from the first line on which they differ.
  const size_t start =
      texts[0]
          .substr(0, std::ranges::mismatch(texts[0], theirs).in1 - texts[0].begin())
          .rfind('\n') +
      1;
  fail(ErrorCode::kMismatch,
       "%s: rank %d has %s, and rank %d has %s; give all ranks the same arguments and files",
       operation_, group_->ranks()[0], in_quotes(texts[0].substr(start)),
       group_->ranks()[other - hashes.begin()], in_quotes(theirs.substr(start)));
}

void CollectiveIo::require_same_lineages(const std::map<std::string, ShardTensor>& tensors) const {
  // Ranks outside a mesh may have skipped its operators, and parallel sub-meshes are not compared.
  struct Record {
    uint64_t mesh;
    uint64_t lineage;
  };
  const auto record_of = [](const ShardTensor& tensor) {
    return tensor.mesh().is_member()
               ? Record{tensor.mesh().state().topology.hash(), lineage_of(tensor)}
               : Record{};
  };
  const auto first_difference = [&](const Record& own) -> std::optional<std::pair<int, int>> {
    const std::vector<Record> all = gather_values(*group_, operation_, own);
    std::map<uint64_t, int> first_member;
    for (int index = 0; index < std::ssize(all); ++index) {
      const int first = first_member.try_emplace(all[index].mesh, index).first->second;
      if (all[first].lineage != all[index].lineage) return {{first, index}};
    }
    return std::nullopt;
  };
  // One round serves all the tensors, unless something differs.
  Record summary = {};
  for (const auto& [name, tensor] : tensors) {
    const Record own = record_of(tensor);
    summary = {Hash().add(summary.mesh).add(own.mesh).value(),
               Hash().add(summary.lineage).add(own.lineage).value()};
  }
  const auto is_on_first_mesh = [&](const auto& entry) {
    return entry.second.mesh() == tensors.begin()->second.mesh();
  };
  if (std::ranges::all_of(tensors, is_on_first_mesh) && !first_difference(summary)) return;
  for (const auto& [name, tensor] : tensors) {
    const std::optional<std::pair<int, int>> pair = first_difference(record_of(tensor));
    if (!pair) continue;
    fail(ErrorCode::kMismatch,
         "%s: ranks %d and %d have computed %s differently, so nothing was saved: at some earlier "
         "point they passed different numbers, Tensors, ShardTensors or random seeds, or only one "
         "of them made a write. Give every rank the same",
         operation_, group_->ranks()[pair->first], group_->ranks()[pair->second], in_quotes(name));
  }
}

std::vector<uint64_t> CollectiveIo::sums(const std::vector<uint64_t>& terms) const {
  std::vector<uint64_t> totals(terms.size());
  const auto region_of = [](const std::vector<uint64_t>& values) {
    return compact_region(reinterpret_cast<const std::byte*>(values.data()), DType::kUInt64,
                          {std::ssize(values)});
  };
  all_reduce(*group_, {.operation = operation_, .is_metadata = true}, ReduceOp::kSum,
             region_of(terms), region_of(totals));
  return totals;
}

void CollectiveIo::verify(const StoreNode& array) {
  if (!array.has_overall_checksum()) return;
  uint32_t own = 0;
  attempt([&] { own = array.checksum_term(group_->index(), group_->size()); });
  uint32_t difference = 0;
  for (const uint32_t term : gather_values(*group_, operation_, own)) difference ^= term;
  agree();
  if (difference != 0) with_error_subject(subject_, fail_overall_checksum);
}

CollectiveOutput::CollectiveOutput(CollectiveIo& ranks, const std::string& path, Check check,
                                   absl::FunctionRef<void(const Folder&)> create)
    : check_(std::move(check)) {
  ranks.agree([&] {
    if (!ranks.is_first()) return;
    path_ = std::filesystem::absolute(path);
    refresh_path(path_);
    check_not_mounted(path_);
    check_(path_);
    staging_ = std::make_unique<Staging>(path_);
    create(Folder(staging_path(path_)));
  });
  ranks.agree([&] {
    const std::string folder = staging_path(path);
    refresh_path(folder);
    folder_ = Folder(folder);
  });
}

void CollectiveOutput::publish(CollectiveIo& ranks) {
  ranks.agree();
  ranks.agree([&] {
    const std::unique_ptr<Staging> staging = std::move(staging_);
    if (staging == nullptr) return;
    // Files may have been put there since the save began.
    refresh_path(path_);
    check_(path_);
    staging->publish();
  });
}

ShardTensor read_own_shard(const StoreNode& array, const Shape& origin, const ShardSpec& spec) {
  Box box = spec.local_box();
  const ShardTensor tensor =
      wrap(spec, Tensor::empty(box.shape, array.entry().dtype, spec.mesh().device()));
  if (!spec.mesh().is_member() || box.empty() || fill_if_identity(tensor)) return tensor;
  for (int dim = 0; dim < origin.size(); ++dim) box.offset[dim] += origin[dim];
  const Tensor host =
      tensor.device().is_cpu() ? tensor.local() : Tensor::empty(box.shape, tensor.dtype());
  array.read(box, host.region());
  if (!tensor.device().is_cpu()) tensor.local().copy_from(host);
  return tensor;
}

}  // namespace shardtensor::internal
