#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_texts.h"

#include <algorithm>
#include <memory_resource>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/hdf5_dataset.h"
#include "shardtensor/io/formats/hdf5_metadata.h"
#include "shardtensor/io/formats/texts.h"

namespace shardtensor::internal {
namespace {

// HDF5 takes the memory for strings from here. Many elements can refer to one long string, so the
// size of the file is no bound.
struct Hdf5StringArena {
  static void* allocate(size_t bytes, void* self) noexcept {
    auto& arena = *static_cast<Hdf5StringArena*>(self);
    // The closing zero is not counted.
    arena.used += std::max<size_t>(bytes, 1) - 1;
    try {
      return arena.is_past_limit() ? nullptr : arena.memory.allocate(bytes, 1);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }
  static void release(void* /*string*/, void* /*self*/) noexcept {}

  bool is_past_limit() const { return used > kMaxTextBytes; }

  std::pmr::monotonic_buffer_resource memory;
  size_t used = 0;
};

void require_texts_within(const Shape& stored, const Shape& padded) {
  if (!std::ranges::equal(stored, padded, std::less_equal()))
    fail_io("has changed while it was read; try again");
}

std::vector<std::string> read_hdf5_strings(hid_t dataset, hid_t type, const Shape& shape) {
  require_own_hdf5_storage(Hdf5Handle(H5Dget_create_plist(dataset)));
  const Shape stored = hdf5_shape_in(Hdf5Handle(H5Dget_space(dataset)));
  require_texts_within(stored, shape);
  Hdf5StringArena arena;
  const Hdf5Handle transfer(H5Pcreate(H5P_CLS_DATASET_XFER_ID_g));
  hdf5_checked(H5Pset_vlen_mem_manager(transfer, Hdf5StringArena::allocate, &arena,
                                       Hdf5StringArena::release, nullptr));
  std::vector<const char*> strings(stored.numel());
  if (!strings.empty() &&
      H5Dread(dataset, type, H5S_ALL, H5S_ALL, transfer, static_cast<void*>(strings.data())) < 0)
    arena.is_past_limit() ? fail_too_much_text() : fail_hdf5();
  std::vector<std::string> texts(shape.numel());
  const Shape strides = compact_strides(shape);
  Shape index = Shape::filled(stored.size(), 0);
  for (const char* string : strings) {
    if (string != nullptr) texts[dot(index, strides)] = string;
    advance(index, stored);
  }
  return texts;
}

}  // namespace

std::vector<std::string> read_hdf5_texts(const Hdf5Location& dataset,
                                         const NetcdfVariable& variable) {
  check_size_of_stored_texts(variable, 1);
  std::unique_ptr<StoreNode> bytes;
  bool has_blanks = false;
  {
    const Hdf5Lock lock;
    Hdf5Handle handle = dataset.open();
    const Hdf5Handle type(H5Dget_type(handle));
    if (H5Tis_variable_str(type) > 0) return read_hdf5_strings(handle, type, variable.shape);
    check_size_of_stored_texts(variable, static_cast<int64_t>(H5Tget_size(type)));
    has_blanks = variable.shape.numel() > 0 && is_padded_with_blanks(type);
    bytes = open_hdf5_dataset(std::move(handle), /*as_bytes=*/true);
  }
  const Box stored = whole(bytes->entry().shape);
  const int64_t length = stored.shape[stored.shape.size() - 1];
  Shape padded = variable.shape;
  padded.push_back(length);
  require_texts_within(stored.shape, padded);
  std::string characters(padded.numel(), '\0');
  if (!stored.empty())
    bytes->read(stored, compact_region(characters.data(), DType::kUInt8, padded).subregion(stored));
  std::vector<std::string> texts = joined_characters(variable, characters);
  for (std::string& text : texts) {
    if (length > 1) text = without_padding(std::move(text), has_blanks);
  }
  return texts;
}

}  // namespace shardtensor::internal

#endif
