#include <absl/strings/str_replace.h>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <algorithm>

#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/io/array_writer.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/conversion_plan.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/named_arrays.h"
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
  const Shape unit = source.chunks.empty() ? contiguous_chunks(source.shape, item, kBlockBytes)
                                           : source.smallest_chunks();
  Shape counts = chunks;
  for (int dim = 0; dim < chunks.size(); ++dim)
    counts[dim] = ceil_div(std::min(unit[dim], source.shape[dim]), chunks[dim]);
  Shape block = contiguous_chunks(
      counts, 1, std::clamp<int64_t>(kBlockBytes / (item * chunks.numel()), 1, kMaxChunksPerBlock));
  for (int dim = 0; dim < chunks.size(); ++dim) block[dim] *= chunks[dim];
  return {source.shape, block};
}

// zarr-python passes over a member that has a backslash in its name, and a member "zarr.json" would
// clash with its group's metadata.
std::string zarr_key_of(const StoredEntry& entry) {
  std::vector<std::string> names =
      absl::StrSplit(absl::StrReplaceAll(entry.name, {{"\\", "%5C"}}), '/');
  std::ranges::replace(names, std::string("zarr.json"), member_key("zarr.json"));
  return absl::StrJoin(names, "/");
}

std::string staged_key_of(const StoredEntry& entry) {
  return entry.name.empty() ? kStagedKey : joined_key(kStagedKey, zarr_key_of(entry));
}

// An array of texts is small, and becomes a single chunk.
struct TextCopy {
  TextCopy(StoredEntry texts, int level) : entry(std::move(texts)), zstd_level(level) {
    entry.chunks = entry.shape;
    if (entry.shape.numel() == 0) std::ranges::fill(entry.chunks, 1);
    metadata = format_zarr3_texts(entry, zstd_level);
  }

  std::string read(const StoreNode& root) const {
    const std::optional<TextArray> array = read_texts_below(root, entry.name);
    if (!array || array->entry.shape != entry.shape)
      fail_io("was replaced while it was read; read it again");
    return encode_variable_texts(array->texts);
  }

  void write(const Folder& folder, const std::string& encoded) const {
    if (entry.shape.numel() == 0) return;
    folder.write(joined_key(staged_key_of(entry), written_chunk_key(whole(entry.shape).offset)),
                 packed_chunk(std::as_bytes(std::span(encoded)), zstd_level));
  }

  StoredEntry entry;
  int zstd_level;
  std::string metadata;
};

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

std::vector<StoredEntry> convert(const World& world, const std::string& source,
                                 const std::string& target, const ConvertOptions& options) {
  CollectiveIo reading("convert", world.state().control(),
                       subject_of("convert", source, options.member));
  CollectiveIo writing("convert", world.state().control(), subject_of("convert", target));
  Format format = {};
  writing.agree([&] { format = format_for(target); });
  std::optional<ConversionPlan> conversion;
  reading.agree([&] {
    refresh_path(joined_key(source, options.member));
    conversion.emplace(source, options, format);
  });
  const StoreNode& root = *conversion->root;
  const std::vector<StoredEntry>& entries = conversion->entries;

  std::vector<ArrayCopy> copies;
  std::vector<TextCopy> text_copies;
  std::string plan = (options.raw ? "raw " : "") + target;
  int64_t total = 0;
  writing.agree([&] {
    if (format == Format::kZarr) conversion->arrange_for_zarr(target);
    const auto suits_chunks = [&](const StoredEntry& entry) {
      return entry.is_array && entry.shape.size() == options.chunks.size();
    };
    // Chunks that suit no array go to all, whose writers then refuse them.
    const bool chunks_suit_some = std::ranges::any_of(entries, suits_chunks);
    for (const StoredEntry& entry : entries) {
      if (entry.is_text)
        plan += "\n" + entry.name + text_copies.emplace_back(entry, options.zstd_level).metadata;
      if (!entry.is_array) continue;
      const Shape asked = suits_chunks(entry) || !chunks_suit_some ? options.chunks : Shape();
      const ArrayWriter writer(format, staged_key_of(entry), entry,
                               {.chunks = asked, .zstd_level = options.zstd_level});
      for (const Shape& chunks :
           {writer.grid().chunks, entry.chunks.empty() ? writer.grid().chunks : entry.chunks}) {
        if (ChunkGrid{entry.shape, chunks}.indices_in(whole(entry.shape)).shape.numel() /
                world.size() >
            kMaxChunksPerRead)
          fail_io("would take over %d chunks for each rank, for the shape %s in %s; check that",
                  kMaxChunksPerRead, to_string(entry.shape), in_quotes(source));
      }
      copies.push_back(
          {conversion->source_of(entry), writer, blocks_for(entry, writer.grid().chunks)});
      total += copies.back().count();
      plan += "\n" + entry.name + writer.metadata();
    }
  });
  writing.require_same(plan);
  const auto check = [&](const std::string& path) {
    if (!conversion->is_one_array() && has_content(path))
      fail_io("exists, and a group replaces nothing; remove it, or choose another name");
    check_array_replaceable(path, format);
  };
  // A lone array gets the group that `save` would give it, so that either call may replace it.
  const auto group_metadata = [&](const StoredEntry& group) {
    if (!conversion->is_one_array()) return format_zarr3(group);
    return format_consolidated({.members = {{zarr_key_of(entries[1]), copies[0].writer.metadata()}},
                                .written_by = kWrittenBySave});
  };
  CollectiveOutput output(writing, target, check, [&](const Folder& folder) {
    for (const StoredEntry& entry : entries) {
      if (!entry.is_array && !entry.is_text)
        folder.write(joined_key(staged_key_of(entry), "zarr.json"), group_metadata(entry));
    }
    for (const ArrayCopy& copy : copies) copy.writer.create(folder);
    for (const TextCopy& copy : text_copies)
      folder.write(joined_key(staged_key_of(copy.entry), "zarr.json"), copy.metadata);
  });

  for (int64_t number = world.rank(); number < std::ssize(text_copies); number += world.size()) {
    const TextCopy& copy = text_copies[number];
    std::string encoded;
    reading.attempt([&] {
      with_error_subject("has a member " + in_quotes(copy.entry.name) + " that",
                         [&] { encoded = copy.read(root); });
    });
    writing.attempt([&] { copy.write(output.folder(), encoded); });
  }
  reading.agree();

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
            chunks = copy.chunks_of(root, number);
            return;
          }
          with_error_subject("has a member " + in_quotes(copy.name) + " that", [&] {
            if (member == nullptr) member = open_below(root, copy.name);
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
  return conversion->left_out;
}

}  // namespace shardtensor
