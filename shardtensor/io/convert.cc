#include <algorithm>

#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/io/array_writer.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/replacement.h"

namespace shardtensor {

using namespace internal;

namespace {

constexpr int64_t kBlockBytes = 32 << 20;
constexpr int64_t kMaxChunksPerBlock = 4096;

// Returns the grid of blocks in which an array is copied. A block consists of whole chunks of the
// target, and if memory allows it has enough of them to cover a chunk of the source.
ChunkGrid blocks_for(const StoredEntry& source, const Shape& chunks) {
  const int64_t item = item_size(source.dtype);
  const Shape unit =
      source.chunks.empty() ? contiguous_chunks(source.shape, item, kBlockBytes) : source.chunks;
  Shape counts = chunks;
  for (int dim = 0; dim < chunks.size(); ++dim)
    counts[dim] = ceil_div(std::min(unit[dim], source.shape[dim]), chunks[dim]);
  Shape block = contiguous_chunks(
      counts, 1, std::clamp<int64_t>(kBlockBytes / (item * chunks.numel()), 1, kMaxChunksPerBlock));
  for (int dim = 0; dim < chunks.size(); ++dim) block[dim] *= chunks[dim];
  return {source.shape, block};
}

// An array with named dimensions stays in its group, since xarray opens only groups.
bool is_just_one_array(const std::vector<StoredEntry>& entries) {
  return entries.size() == 2 && entries[0].attributes == "{}" && entries[1].is_array &&
         entries[1].dimension_names.empty();
}

struct ArrayCopy {
  int64_t count() const { return blocks.indices_in(whole(blocks.shape)).shape.numel(); }

  std::vector<Chunk> chunks_of(const StoreNode& array, int64_t number) const {
    const Box box = blocks.box_at(unravel_index(blocks.indices_in(whole(blocks.shape)), number));
    const Tensor block = Tensor::empty(box.shape, array.entry().dtype);
    if (number == 0) array.verify();
    array.read(box, block.region());
    const Box chunk_indices = writer.grid().indices_in(box);
    std::vector<Chunk> chunks;
    for (int64_t index = 0; index < chunk_indices.shape.numel(); ++index) {
      const Shape chunk_index = unravel_index(chunk_indices, index);
      const Tensor values = block.slice(relative_to(writer.grid().box_at(chunk_index), box.offset));
      chunks.push_back({chunk_index, values.is_contiguous() ? values : values.clone()});
    }
    return chunks;
  }

  std::string name;
  ArrayWriter writer;
  ChunkGrid blocks;
};

}  // namespace

void convert(const World& world, const std::string& source, const std::string& target,
             const ConvertOptions& options) {
  CollectiveIo reading("convert", world.state().control(),
                       subject_of("convert", source, options.member));
  CollectiveIo writing("convert", world.state().control(), subject_of("convert", target));
  Format format = {};
  writing.agree([&] { format = format_for(target); });
  std::unique_ptr<StoreNode> root;
  std::vector<StoredEntry> entries;
  reading.agree([&] {
    refresh_path(joined_key(source, options.member));
    root = open_stored(source, options.member);
    entries = entries_of(*root);
    if (format == Format::kNpy || is_just_one_array(entries)) {
      root = decoded_unless(options.raw || format == Format::kZarr, only_array(std::move(root)));
      entries = {root->entry()};
    }
    for (StoredEntry& entry : entries) {
      if (!entry.problem.empty()) fail_member(*root, entry, entry.name);
      if (entry.is_array && format == Format::kZarr) entry.attributes = attributes_for_zarr3(entry);
    }
  });

  const auto key_of = [](const StoredEntry& entry) {
    return entry.name.empty() ? kStagedKey : joined_key(kStagedKey, entry.name);
  };
  std::vector<ArrayCopy> copies;
  std::string plan = (options.raw ? "raw " : "") + target;
  int64_t total = 0;
  writing.agree([&] {
    for (const StoredEntry& entry : entries) {
      if (!entry.is_array) continue;
      const ArrayWriter writer(format, key_of(entry), entry, {options.chunks, options.zstd_level});
      for (const Shape& chunks :
           {writer.grid().chunks, entry.chunks.empty() ? writer.grid().chunks : entry.chunks}) {
        if (ChunkGrid{entry.shape, chunks}.indices_in(whole(entry.shape)).shape.numel() /
                world.size() >
            kMaxChunksPerRead)
          fail_io("would take over %d chunks for each rank, for the shape %s in %s; check that",
                  kMaxChunksPerRead, to_string(entry.shape), in_quotes(source));
      }
      copies.push_back({entry.name, writer, blocks_for(entry, writer.grid().chunks)});
      total += copies.back().count();
      plan += "\n" + entry.name + writer.metadata();
    }
  });
  writing.require_same(plan);
  const auto check = [&](const std::string& path) {
    if (!entries[0].is_array && has_content(path))
      fail_io("exists, and a group replaces nothing; remove it, or choose another name");
    check_array_replaceable(path, format);
  };
  CollectiveOutput output(writing, target, check, [&](const Folder& folder) {
    for (const StoredEntry& entry : entries) {
      if (!entry.is_array)
        folder.write(joined_key(key_of(entry), "zarr.json"), format_zarr3(entry));
    }
    for (const ArrayCopy& copy : copies) copy.writer.create(folder);
  });

  // The ranks compare errors now and then, so that an error stops all of them soon, and none waits
  // long enough to time out.
  constexpr int64_t kRoundsPerErrorCheck = 16;
  int64_t done = 0;
  for (const ArrayCopy& copy : copies) {
    std::unique_ptr<StoreNode> member;
    for (int64_t number = 0; number < copy.count(); ++number, ++done) {
      if (done % world.size() == world.rank()) {
        std::vector<Chunk> chunks;
        reading.attempt([&] {
          if (copy.name.empty()) {
            chunks = copy.chunks_of(*root, number);
            return;
          }
          with_error_subject("has a member " + in_quotes(copy.name) + " that", [&] {
            if (member == nullptr) member = open_below(*root, copy.name);
            chunks = copy.chunks_of(*member, number);
          });
        });
        writing.attempt([&] { copy.writer.write(output.folder(), chunks); });
      }
      if ((done + 1) % (kRoundsPerErrorCheck * world.size()) == 0 || done + 1 == total) {
        reading.agree();
        writing.agree();
      }
      if (options.progress) options.progress(done + 1, total);
    }
  }
  output.publish(writing);
}

}  // namespace shardtensor
