#include "shardtensor/io/arrays.h"

#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/chunk_gathering.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {

using namespace internal;

ShardTensor load(const std::string& path, const DeviceMesh& mesh, std::vector<Placement> placements,
                 const ReadOptions& options) {
  const TracedCall call(mesh.world(), "load", mesh);
  CollectiveIo ranks("load", mesh.state().require_metadata_group("load"),
                     subject_of("load", path, options.member));
  std::unique_ptr<StoreNode> array;
  std::optional<ShardSpec> spec;
  Box box;
  ranks.agree([&] {
    refresh_path(joined_key(path, options.member));
    array = decoded_unless(options.raw, only_array(open_stored(path, options.member)));
    const Shape& shape = array->entry().shape;
    box = options.box.value_or(whole(shape));
    bool fits = box.offset.size() == shape.size() && box.shape.size() == shape.size();
    for (int dim = 0; fits && dim < shape.size(); ++dim)
      fits = box.offset[dim] >= 0 && box.shape[dim] >= 0 &&
             box.shape[dim] <= shape[dim] - box.offset[dim];
    if (!fits) {
      fail_argument("has the shape %s, which does not hold a box of %s at %s; choose one within it",
                    to_string(shape), to_string(box.shape), to_string(box.offset));
    }
    with_error_subject("cannot be placed so:",
                       [&] { spec.emplace(mesh, box.shape, std::move(placements), options.cuts); });
  });
  ranks.require_same(absl::StrFormat("%s: %s%s %s of %s, %s", path, options.raw ? "raw " : "",
                                     to_string(array->entry().dtype), to_string(box),
                                     options.member, to_string(spec.value())));
  ShardTensor tensor;
  ranks.agree([&] { tensor = read_own_shard(*array, box.offset, *spec); });
  ranks.verify(*array);
  return with_lineage(std::move(tensor),
                      hash_of("load", path, options.member, options.raw, box.offset));
}

void save(const std::string& path, const ShardTensor& tensor, const WriteOptions& options) {
  tensor.state("save");
  const TracedCall call(tensor.mesh().world(), "save", tensor);
  CollectiveIo ranks("save", tensor.mesh().state().require_metadata_group("save"),
                     subject_of("save", path));
  ranks.require_same(absl::StrFormat("%s in chunks of %s at level %d, %s", path,
                                     to_string(options.chunks), options.zstd_level,
                                     to_string(tensor)));
  ranks.require_same_lineages({{path, tensor}});
  Format format = {};
  std::unique_ptr<ArrayWriter> writer;
  ranks.agree([&] {
    format = format_for(path);
    writer = std::make_unique<ArrayWriter>(
        format, kStagedKey,
        StoredEntry{.name = "", .is_array = true, .shape = tensor.shape(), .dtype = tensor.dtype()},
        options);
  });
  CollectiveOutput output(
      ranks, path, [&](const std::string& target) { check_array_replaceable(target, format); },
      [&](const Folder& folder) { writer->create(folder); });
  gather_chunks("save", without_partial(tensor), writer->grid(),
                [&](const std::vector<Chunk>& chunks) {
                  ranks.attempt([&] { writer->write(output.folder(), chunks); });
                });
  output.publish(ranks);
}

std::vector<StoredEntry> inspect(const std::string& path) {
  std::vector<StoredEntry> entries;
  refresh_path(path);
  with_error_subject(subject_of("inspect", path),
                     [&] { entries = entries_of(*open_stored(path)); });
  return entries;
}

}  // namespace shardtensor
