#include "shardtensor/io/formats/staged_read.h"

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"

namespace shardtensor::internal {

void read_in_halves(const Box& box, const Region& to, BoxReader read) {
  int dim = 0;
  while (box.shape[dim] == 1) ++dim;
  for (const int half : {0, 1}) {
    const Box part = part_of(box, dim, 2, half);
    read(part, to.subregion(relative_to(part, box.offset)));
  }
}

void read_through_compact(const Box& box, const Region& to, BoxReader read) {
  if (box.empty()) return;
  if (to.is_compact()) return read(box, to);
  if (to.bytes() > kMaxStagedReadBytes) {
    return read_in_halves(box, to, [&](const Box& half, const Region& into) {
      read_through_compact(half, into, read);
    });
  }
  const Buffer staging(to.bytes());
  const Region compact = compact_region(staging.data(), to.dtype, to.shape);
  read(box, compact);
  copy(to, compact);
}

}  // namespace shardtensor::internal
