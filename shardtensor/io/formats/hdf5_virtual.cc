#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_virtual.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <set>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/hdf5_dataset.h"
#include "shardtensor/io/formats/hdf5_metadata.h"
#include "shardtensor/io/formats/hdf5_selection.h"

namespace shardtensor::internal {

/// A mapping pairs selected elements of a source with as many of the dataset, in row-major order.
struct VirtualMapping {
  /// The dataset's own file has the name ".".
  std::string file;
  std::string dataset;
  /// If there is no selection, all of the source is mapped.
  std::optional<Hdf5Selection> in_source;
  Hdf5Selection in_dataset;
};

struct VirtualLayout {
  /// While the dataset is open, HDF5 does not parse its mappings again.
  Hdf5Handle dataset;
  StoredEntry entry = {};
  Scalar fill = {};
  std::vector<VirtualMapping> mappings = {};
};

namespace {

size_t count_of_virtual_mappings(hid_t properties) {
  size_t count = 0;
  if (H5Pget_layout(properties) == H5D_VIRTUAL)
    hdf5_checked(H5Pget_virtual_count(properties, &count));
  return count;
}

std::string name_in_virtual_mapping(ssize_t (*get)(hid_t, size_t, char*, size_t), hid_t properties,
                                    size_t index) {
  std::string name(hdf5_checked(get(properties, index, nullptr, 0)), '\0');
  hdf5_checked(get(properties, index, name.data(), name.size() + 1));
  // These names are patterns, in which a percent sign is written twice.
  return absl::StrReplaceAll(name, {{"%%", "%"}});
}

std::optional<Hdf5Selection> selection_unless_all(hid_t space) {
  if (H5Sget_select_type(space) == H5S_SEL_ALL) return std::nullopt;
  return Hdf5Selection::of_hyperslab(space);
}

std::shared_ptr<const VirtualLayout> read_virtual_layout(const Hdf5File& file, Hdf5Handle dataset,
                                                         hid_t properties) {
  VirtualLayout layout = {std::move(dataset)};
  StoredEntry& entry = layout.entry;
  entry.is_array = true;
  entry.dtype = hdf5_elements_of(Hdf5Handle(H5Dget_type(layout.dataset))).dtype;
  entry.shape = hdf5_shape_in(hdf5_space_of(layout.dataset));
  check_shape("cannot be loaded", entry.shape, item_size(entry.dtype));
  layout.fill = hdf5_fill_value_of(layout.dataset).value_or(Scalar().to(entry.dtype, ""));
  std::set<std::string> found_files = {"."};
  for (size_t index = 0; index < count_of_virtual_mappings(properties); ++index) {
    const Hdf5Handle space(H5Pget_virtual_vspace(properties, index));
    if (H5Sget_select_type(space) == H5S_SEL_NONE) continue;
    VirtualMapping mapping = {
        .file = name_in_virtual_mapping(H5Pget_virtual_filename, properties, index),
        .dataset = name_in_virtual_mapping(H5Pget_virtual_dsetname, properties, index),
        .in_source = selection_unless_all(Hdf5Handle(H5Pget_virtual_srcspace(properties, index))),
        .in_dataset = selection_unless_all(space).value_or(Hdf5Selection(entry.shape))};
    if (!mapping.in_dataset.fits_in(entry.shape))
      fail_io("is virtual, and maps elements beyond its shape; write it again");
    // Each rank opens only the sources that it reads, but all can tell that a file is missing.
    if (found_files.insert(mapping.file).second) {
      with_error_subject(
          "is virtual, with a source in the file " + in_quotes(mapping.file) + ", which",
          [&] { file.find_linked(mapping.file); });
    }
    layout.mappings.push_back(std::move(mapping));
  }
  return std::make_shared<const VirtualLayout>(std::move(layout));
}

// Reads `box` of an array of `shape` into `to`. The function reads the same elements as an array of
// `stored` shape.
void read_as_reshaped(const Shape& shape, const Shape& stored, const Box& box, const Region& to,
                      BoxReader read) {
  const auto without_ones = [](const Shape& extents) {
    std::vector<int64_t> kept(extents.begin(), extents.end());
    std::erase(kept, 1);
    return kept;
  };
  if (without_ones(shape) == without_ones(stored)) {
    Box same = whole(stored);
    Region into = compact_region(to.data, to.dtype, stored);
    for (int dim = 0, other = 0; dim < shape.size(); ++dim) {
      if (shape[dim] == 1) continue;
      while (stored[other] == 1) ++other;
      same.offset[other] = box.offset[dim];
      same.shape[other] = into.shape[other] = box.shape[dim];
      into.strides[other++] = to.strides[dim];
    }
    return read(same, into);
  }
  // Otherwise everything from the box's first element to its last is read, in a few runs.
  const int64_t item = item_size(to.dtype);
  const Shape strides = compact_strides(shape);
  const int64_t first = dot(box.offset, strides);
  const int64_t count = dot(box.shape, strides) - dot(Shape::filled(shape.size(), 1), strides) + 1;
  if (count * item > kMaxStagedReadBytes) {
    return read_in_halves(box, to, [&](const Box& half, const Region& into) {
      read_as_reshaped(shape, stored, half, into, read);
    });
  }
  const Buffer staging(count * item);
  for (int64_t done = 0; done < count;) {
    Box run = {unravel_index(whole(stored), first + done), Shape::filled(stored.size(), 1)};
    for (int dim = stored.size() - 1; dim >= 0; --dim) {
      run.shape[dim] = std::min(stored[dim] - run.offset[dim], (count - done) / run.shape.numel());
      if (run.shape[dim] != stored[dim]) break;
    }
    read(run, compact_region(staging.data() + done * item, to.dtype, run.shape));
    done += run.shape.numel();
  }
  copy(to, {staging.data(), to.dtype, box.shape, compact_strides(shape, item)});
}

// HDF5 clamps a value that an integer cannot hold, and we refuse a source that may have one.
bool is_safe_virtual_conversion(DType from, DType to) {
  if (from == to) return true;
  if (is_complex(from) || is_complex(to)) return is_complex(from) && is_complex(to);
  if (is_inexact(to)) return true;
  const auto is_unsigned = [](DType dtype) { return to_string(dtype).starts_with('u'); };
  return !is_inexact(from) && item_size(to) > item_size(from) &&
         (is_unsigned(from) || !is_unsigned(to));
}

class VirtualDataset final : public StoreNode {
 public:
  VirtualDataset(std::shared_ptr<Hdf5File> file, std::shared_ptr<const VirtualLayout> layout)
      : file_(std::move(file)), layout_(std::move(layout)) {
    entry_ = layout_->entry;
  }

  void read(const Box& box, const Region& to) const override {
    int64_t nested_mappings = 0;
    read_nested(box, to, 0, nested_mappings);
  }

 private:
  // A source can be virtual too. These limits end a loop, and mappings that multiply.
  static constexpr int kMaxDepth = 4;
  static constexpr int64_t kMaxNestedMappings = 100000;

  // This holds the last source open, since neighbouring mappings often share one.
  struct Source {
    const VirtualMapping* mapping = nullptr;
    std::shared_ptr<Hdf5File> file;
    std::unique_ptr<StoreNode> elements;
  };

  void read_nested(const Box& box, const Region& to, int depth, int64_t& nested_mappings) const {
    if (depth > 0) nested_mappings += std::ssize(layout_->mappings);
    if (depth == kMaxDepth || nested_mappings > kMaxNestedMappings)
      fail_io(
          "is virtual within others, over %d deep or with over %d mappings; look for a source that "
          "makes a loop",
          kMaxDepth, kMaxNestedMappings);
    const auto covers_box = [&](const VirtualMapping& mapping) {
      return mapping.in_dataset.part_within(box).shape == box.shape;
    };
    if (std::ranges::none_of(layout_->mappings, covers_box)) fill(to, layout_->fill);
    Source source;
    for (const VirtualMapping& mapping : layout_->mappings) {
      const Box part = mapping.in_dataset.part_within(box);
      if (part.empty()) continue;
      const auto read_source = [&](const Box& wanted, const Region& into) {
        const auto* nested = dynamic_cast<const VirtualDataset*>(source.elements.get());
        if (nested == nullptr) return source.elements->read(wanted, into);
        nested->read_nested(wanted, into, depth + 1, nested_mappings);
      };
      const std::string subject = absl::StrFormat(
          "has the source %s in %s, which", in_quotes(mapping.dataset), in_quotes(mapping.file));
      with_error_subject(subject, [&] {
        open_source(mapping, source);
        const StoredEntry& stored = source.elements->entry();
        const Hdf5Selection selection = checked_selection(mapping, stored);
        const auto read_selected = [&](const Box& wanted, const Region& into) {
          selection.gather(wanted, into, stored.dtype, read_source);
        };
        mapping.in_dataset.scatter(part, box, to, [&](const Box& piece, const Region& into) {
          read_as_reshaped(mapping.in_dataset.shape(), selection.shape(), piece, into,
                           read_selected);
        });
      });
    }
  }

  void open_source(const VirtualMapping& mapping, Source& source) const {
    const bool is_same_file = source.mapping != nullptr && source.mapping->file == mapping.file;
    if (is_same_file && source.mapping->dataset == mapping.dataset) return;
    const Hdf5Lock lock;
    if (!is_same_file) source.file = mapping.file == "." ? file_ : file_->open_linked(mapping.file);
    const std::optional<Hdf5Location> found = follow_hdf5_path({source.file}, mapping.dataset);
    if (!found) fail_io("is missing; restore it");
    source.elements = open_hdf5_elements(*found);
    source.mapping = &mapping;
  }

  Hdf5Selection checked_selection(const VirtualMapping& mapping, const StoredEntry& source) const {
    Hdf5Selection selection = mapping.in_source.value_or(Hdf5Selection(source.shape));
    if (!selection.fits_in(source.shape) ||
        selection.shape().numel() != mapping.in_dataset.shape().numel())
      fail_io("has the shape %s, and not the one that was mapped; restore it, or map it again",
              to_string(source.shape));
    if (!is_safe_virtual_conversion(source.dtype, entry_.dtype))
      fail_io("holds %s, which %s may not hold; give the virtual dataset that dtype",
              to_string(source.dtype), to_string(entry_.dtype));
    return selection;
  }

  std::shared_ptr<Hdf5File> file_;
  std::shared_ptr<const VirtualLayout> layout_;
};

}  // namespace

std::unique_ptr<StoreNode> open_hdf5_elements(const Hdf5Location& dataset) {
  Hdf5Handle handle = dataset.open();
  if (H5Iget_type(handle) != H5I_DATASET) fail_io("is not a dataset");
  auto& layouts = dataset.file->cache().virtual_layouts;
  if (!layouts.contains(dataset.path)) {
    const Hdf5Handle properties(H5Dget_create_plist(handle));
    if (H5Pget_layout(properties) != H5D_VIRTUAL) return open_hdf5_dataset(std::move(handle));
    layouts.emplace(dataset.path,
                    read_virtual_layout(*dataset.file, std::move(handle), properties));
  }
  return std::make_unique<VirtualDataset>(dataset.file, layouts.at(dataset.path));
}

Hdf5Handle hdf5_space_of(hid_t dataset) {
  // Only a mapping of unlimited length depends on its source, and reading its selection throws.
  const Hdf5Handle properties(H5Dget_create_plist(dataset));
  for (size_t index = 0; index < count_of_virtual_mappings(properties); ++index) {
    const Hdf5Handle space(H5Pget_virtual_vspace(properties, index));
    if (H5Sget_select_type(space) != H5S_SEL_NONE) selection_unless_all(space);
  }
  return Hdf5Handle(H5Dget_space(dataset));
}

}  // namespace shardtensor::internal

#endif
