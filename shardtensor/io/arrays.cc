#include "shardtensor/io/arrays.h"

#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/io/zarr_datasets.h"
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
    const std::string member = stored_member_name(path, options.member);
    array = decoded_unless(options.raw, only_array(open_stored(path, member)));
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

std::vector<StoredEntry> inspect(const std::string& path) {
  std::vector<StoredEntry> entries;
  refresh_path(path);
  with_error_subject(subject_of("inspect", path),
                     [&] { entries = entries_of(*open_stored(path)); });
  return entries;
}

}  // namespace shardtensor
