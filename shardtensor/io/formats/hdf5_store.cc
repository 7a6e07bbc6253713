#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <filesystem>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/hdf5_library.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_chunks.h"
#include "shardtensor/io/store.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

constexpr hssize_t kMaxAttributeValues = 1 << 20;
// This is H5T_COMPLEX, which headers before HDF5 2.0 lack.
constexpr int kComplexClass = 11;

Shape shape_in(hid_t space) {
  std::vector<hsize_t> extents(hdf5_checked(H5Sget_simple_extent_ndims(space)));
  if (extents.size() > kMaxDims) fail_io("has more than %d dimensions; reshape it", kMaxDims);
  hdf5_checked(H5Sget_simple_extent_dims(space, extents.data(), nullptr));
  return H5Sget_simple_extent_type(space) == H5S_NULL
             ? Shape{0}
             : Shape(std::vector<int64_t>(extents.begin(), extents.end()));
}

// These are the names that h5py, MATLAB, Octave and others give to a complex number's parts.
bool are_complex_parts(const std::vector<std::string>& fields) {
  if (fields.size() != 2) return false;
  const std::string both = absl::AsciiStrToLower(fields[0] + " " + fields[1]);
  return both == "r i" || both == "re im" || both == "real imag" || both == "real imaginary";
}

// Tells IEEE's half from other floats of two bytes by how one value converts. H5Tget_ebias would do
// too, but a host that links HDF5 statically seldom has that function.
bool is_ieee_half(hid_t type) {
  // These bits read the same in both byte orders.
  auto value = std::bit_cast<double>(uint64_t{0x3c3c3c3c3c3c3c3c});
  return H5Tconvert(type, H5T_NATIVE_DOUBLE_g, 1, &value, nullptr, H5P_DEFAULT) >= 0 &&
         value == 0x1.0fp0;
}

// h5py keeps bools as an enumeration, and complex numbers as pairs. Elements are read as they are
// stored.
NpyHeader elements_of(hid_t type) {
  const H5T_class_t kind = H5Tget_class(type);
  const size_t size = H5Tget_size(type);
  const auto is_one_of = [&](std::initializer_list<hid_t> standards) {
    return std::ranges::any_of(standards,
                               [&](hid_t standard) { return H5Tequal(type, standard) > 0; });
  };
  const auto member_name = [&](unsigned index) {
    const std::unique_ptr<char, herr_t (*)(void*)> name(H5Tget_member_name(type, index),
                                                        H5free_memory);
    return std::string(name != nullptr ? name.get() : "");
  };
  std::string code = "an HDF5 type";
  const std::string order = H5Tget_order(type) == H5T_ORDER_BE ? ">" : "<";
  if (kind == H5T_ENUM && size == 1 && H5Tget_nmembers(type) == 2 &&
      H5Tget_member_index(type, "TRUE") >= 0) {
    code = "b1";
  } else if (kind == H5T_ENUM) {
    return elements_of(Hdf5Handle(H5Tget_super(type)));
  } else if (kind == H5T_INTEGER && H5Tget_precision(type) == 8 * size) {
    code = order + (H5Tget_sign(type) == H5T_SGN_NONE ? "u" : "i") + std::to_string(size);
  } else if (kind == H5T_FLOAT &&
             (is_one_of({H5T_IEEE_F32LE_g, H5T_IEEE_F32BE_g, H5T_IEEE_F64LE_g, H5T_IEEE_F64BE_g}) ||
              (size == 2 && is_ieee_half(type)))) {
    code = order + "f" + std::to_string(size);
  } else if (kind == H5T_COMPOUND) {
    std::vector<std::string> fields(hdf5_checked(H5Tget_nmembers(type)));
    for (unsigned index = 0; index < fields.size(); ++index) fields[index] = member_name(index);
    const Hdf5Handle part(H5Tget_member_type(type, 0));
    if (!are_complex_parts(fields) || H5Tget_class(part) != H5T_FLOAT ||
        H5Tequal(part, Hdf5Handle(H5Tget_member_type(type, 1))) <= 0 ||
        2 * H5Tget_size(part) != size || H5Tget_member_offset(type, 0) != 0 ||
        elements_of(part).dtype == DType::kFloat16) {
      fail_io(
          "holds a compound type with the fields %s, which no dtype matches; save each field as an "
          "array of its own",
          quoted_list(fields));
    }
    code = order + "c" + std::to_string(size);
  } else if (static_cast<int>(kind) == kComplexClass) {
    if (elements_of(Hdf5Handle(H5Tget_super(type))).dtype != DType::kFloat16)
      code = order + "c" + std::to_string(size);
  } else if (kind == H5T_STRING) {
    code = "text";
  }
  NpyHeader elements;
  parse_npy_type(code, elements);
  return elements;
}

template <typename T>
Json values_of(hid_t attribute, hid_t memory_type, size_t count) {
  std::vector<T> values(count);
  hdf5_checked(H5Aread(attribute, memory_type, values.data()));
  return values;
}

Json texts_of(hid_t attribute, hid_t type, size_t count) {
  Json texts = Json::array();
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> pointers(count);
    hdf5_checked(H5Aread(attribute, type, static_cast<void*>(pointers.data())));
    for (char* pointer : pointers) {
      texts.push_back(pointer != nullptr ? pointer : "");
      H5free_memory(pointer);
    }
    return texts;
  }
  const size_t length = H5Tget_size(type);
  std::string all(count * length, '\0');
  hdf5_checked(H5Aread(attribute, type, all.data()));
  for (size_t index = 0; index < count; ++index)
    texts.push_back(all.substr(index * length, length).c_str());
  return texts;
}

// Returns an attribute's value, or null if it is of a type that JSON lacks.
Json attribute_value(hid_t attribute) {
  const Hdf5Handle type(H5Aget_type(attribute));
  const Hdf5Handle space(H5Aget_space(attribute));
  const hssize_t count = H5Sget_simple_extent_npoints(space);
  if (count < 1 || count > kMaxAttributeValues ||
      H5Tget_size(type) > static_cast<size_t>(64 * kMaxAttributeValues / count))
    return {};
  Json flat;
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_STRING) flat = texts_of(attribute, type, count);
  if (kind == H5T_FLOAT) flat = values_of<double>(attribute, H5T_NATIVE_DOUBLE_g, count);
  if (kind == H5T_INTEGER || kind == H5T_ENUM) {
    flat = H5Tget_sign(type) == H5T_SGN_NONE
               ? values_of<uint64_t>(attribute, H5T_NATIVE_UINT64_g, count)
               : values_of<int64_t>(attribute, H5T_NATIVE_INT64_g, count);
  }
  if (flat.is_null()) return flat;
  const bool is_bool = kind == H5T_ENUM && elements_of(type).dtype == DType::kBool;
  for (Json& value : flat) {
    if (is_bool) value = value != 0;
    if (kind == H5T_FLOAT && !std::isfinite(value.get<double>()))
      value = value > 0 ? "Infinity" : value < 0 ? "-Infinity" : "NaN";
  }
  const Shape shape = shape_in(space);
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    Json rows = Json::array();
    for (auto first = flat.begin(); first != flat.end(); first += shape[dim])
      rows.push_back(Json::array_t(first, first + shape[dim]));
    flat = std::move(rows);
  }
  return flat[0];
}

std::string attributes_of(hid_t object) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* found) {
    static_cast<std::vector<std::string>*>(found)->emplace_back(name);
    return 0;
  };
  hdf5_checked(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &names));
  Json attributes = Json::object();
  for (const std::string& name : names)
    attributes[name] = attribute_value(Hdf5Handle(H5Aopen(object, name.c_str(), H5P_DEFAULT)));
  return text_of(attributes);
}

// Returns a dataset's filters if this file decodes its chunks, and an empty list if HDF5 has to.
// Decoding here is safer, since HDF5 trusts whatever length deflate gives.
std::vector<H5Z_filter_t> own_filters(hid_t properties) {
  std::vector<H5Z_filter_t> filters;
  for (int index = 0; index < H5Pget_nfilters(properties); ++index) {
    std::array<char, 64> name = {};
    size_t values = 0;
    filters.push_back(hdf5_checked(H5Pget_filter2(properties, index, nullptr, &values, nullptr,
                                                  name.size() - 1, name.data(), nullptr)));
    if (H5Zfilter_avail(filters.back()) <= 0)
      fail_io("uses the filter %d, %s, which this HDF5 lacks; write it with gzip", filters.back(),
              in_quotes(name.data()));
  }
  unsigned options = 0;
  hdf5_checked(H5Pget_chunk_opts(properties, &options));
  const auto is_ours = [](H5Z_filter_t filter) {
    return filter == H5Z_FILTER_DEFLATE || filter == H5Z_FILTER_SHUFFLE;
  };
  return can_read_raw_chunks() && options == 0 && std::ranges::all_of(filters, is_ours)
             ? filters
             : std::vector<H5Z_filter_t>();
}

class Hdf5Array final : public StoreNode {
 public:
  explicit Hdf5Array(Hdf5Handle dataset)
      : dataset_(std::move(dataset)), type_(H5Dget_type(dataset_)), elements_(elements_of(type_)) {
    const Hdf5Handle properties(H5Dget_create_plist(dataset_));
    const H5D_layout_t layout = H5Pget_layout(properties);
    if (layout == H5D_VIRTUAL || H5Pget_external_count(properties) > 0)
      fail_io("keeps its elements under names that leave the file; copy them into it");
    entry_ = {"",
              true,
              "HDF5",
              attributes_of(dataset_),
              shape_in(Hdf5Handle(H5Dget_space(dataset_))),
              elements_.dtype};
    check_shape("cannot be loaded", entry_.shape, item_size(entry_.dtype));
    if (layout != H5D_CHUNKED) return;
    std::vector<hsize_t> chunks(entry_.shape.size());
    hdf5_checked(H5Pget_chunk(properties, entry_.shape.size(), chunks.data()));
    entry_.chunks = std::vector<int64_t>(chunks.begin(), chunks.end());
    check_shape("has absurd chunks", entry_.chunks, item_size(entry_.dtype));
    filters_ = own_filters(properties);
    if (entry_.chunks.numel() == 0 ||
        entry_.chunks.numel() * item_size(entry_.dtype) > kMaxChunkBytes)
      fail_io("has chunks of %s, which are empty or over 2 GiB; write others",
              to_string(entry_.chunks));
  }

  void read(const Box& box, const Region& to) const override {
    if (filters_.empty()) return read_by_library(box, to);
    const ChunkGrid grid = {entry_.shape, entry_.chunks};
    const Box chunk_indices = grid.indices_in(box);
    if (chunk_indices.shape.numel() > kMaxChunksPerRead)
      fail_io("has over %d chunks for one rank; write larger ones", kMaxChunksPerRead);
    for_each_on_threads(chunk_indices.shape.numel(),
                        2 * entry_.chunks.numel() * item_size(to.dtype), [&](int64_t number) {
                          const Box chunk = grid.box_at(unravel_index(chunk_indices, number));
                          const Box part = intersect(chunk, box);
                          with_error_subject("has a chunk at " + to_string(chunk) + " that", [&] {
                            read_chunk(chunk.offset, part,
                                       to.subregion(relative_to(part, box.offset)));
                          });
                        });
  }

  DType attribute_dtype(const std::string& name) const override {
    const Hdf5Lock lock;
    return elements_of(
               Hdf5Handle(H5Aget_type(Hdf5Handle(H5Aopen(dataset_, name.c_str(), H5P_DEFAULT)))))
        .dtype;
  }

 private:
  void read_chunk(const Shape& origin, const Box& part, const Region& to) const {
    const int64_t item = item_size(to.dtype);
    const int64_t count = entry_.chunks.numel();
    const std::vector<hsize_t> offset(origin.begin(), origin.end());
    std::vector<std::byte> bytes;
    uint32_t skipped = 0;
    {
      const Hdf5Lock lock;
      const hsize_t size = raw_chunk_size(dataset_, offset.data());
      // Either the chunk was never written, or HDF5 will report what is wrong with it.
      if (size == 0) return read_by_library(part, to);
      if (std::cmp_greater(size, 2 * count * item + 1024))
        fail_io("has %d bytes, for only %d of elements; write it again", size, count * item);
      bytes.resize(size);
      skipped = read_raw_chunk(dataset_, offset.data(), bytes);
    }
    for (auto stage = std::ssize(filters_) - 1; stage >= 0; --stage) {
      if ((skipped >> stage & 1) != 0) continue;
      std::vector<std::byte> next(count * item);
      if (filters_[stage] == H5Z_FILTER_DEFLATE) {
        next.resize(decompress(ByteCodec::kZlib, bytes, next).size());
      } else if (bytes.size() == next.size()) {
        copy(compact_region(next.data(), DType::kUInt8, {count, item}),
             {bytes.data(), DType::kUInt8, {count, item}, {1, count}});
      } else {
        break;
      }
      bytes = std::move(next);
    }
    if (std::ssize(bytes) != count * item)
      fail_io("has %d bytes where %d belong; write or copy it again", bytes.size(), count * item);
    read_dense(MemoryBytes(bytes), entry_.chunks, elements_.is_byte_swapped,
               relative_to(part, origin), to);
  }

  void read_by_library(const Box& box, const Region& to) const {
    if (box.empty()) return;
    if (!to.is_compact()) {
      const Buffer staging(to.bytes());
      const Region compact = compact_region(staging.data(), to.dtype, to.shape);
      read_by_library(box, compact);
      return copy(to, compact);
    }
    const Hdf5Lock lock;
    const std::vector<hsize_t> offset(box.offset.begin(), box.offset.end());
    const std::vector<hsize_t> extents(box.shape.begin(), box.shape.end());
    const Hdf5Handle in_file(H5Dget_space(dataset_));
    const Hdf5Handle in_memory(extents.empty()
                                   ? H5Screate(H5S_SCALAR)
                                   : H5Screate_simple(box.shape.size(), extents.data(), nullptr));
    if (!extents.empty())
      hdf5_checked(H5Sselect_hyperslab(in_file, H5S_SELECT_SET, offset.data(), nullptr,
                                       extents.data(), nullptr));
    // For elements that were never written, HDF5 may leave the memory as it finds it.
    std::fill_n(to.data, to.bytes(), std::byte());
    hdf5_checked(H5Dread(dataset_, type_, in_memory, in_file, H5P_DEFAULT, to.data));
    normalize_elements({to.data, to.data + to.bytes()}, to.dtype, elements_.is_byte_swapped);
  }

  Hdf5Handle dataset_;
  Hdf5Handle type_;
  NpyHeader elements_;
  std::vector<H5Z_filter_t> filters_;
};

Hdf5Handle open_root_group(const std::string& path) {
  // This is H5F_ACC_RDONLY, whose macro aborts if the library is not the release of the headers.
  constexpr unsigned kReadOnly = 0;
  // The file stays open for as long as anything in it is.
  const Hdf5Handle file(H5Fopen(path.c_str(), kReadOnly, H5P_DEFAULT));
  return Hdf5Handle(H5Gopen2(file, "/", H5P_DEFAULT));
}

class Hdf5Group final : public StoreNode {
 public:
  // Only a file's root group is given the file's path.
  explicit Hdf5Group(Hdf5Handle group, std::string path = {})
      : group_(std::move(group)), path_(std::move(path)) {
    entry_ = {"", false, "HDF5", attributes_of(group_)};
  }

  std::vector<std::string> members() const override {
    const Hdf5Lock lock;
    return link_names(group());
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    const Hdf5Lock lock;
    if (hdf5_checked(H5Lexists(group(), name.c_str(), H5P_DEFAULT)) == 0) return nullptr;
    const Hdf5Handle access(H5Pcreate(H5P_CLS_LINK_ACCESS_ID_g));
    bool leaves = false;
    const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t,
                           void* flag) {
      *static_cast<bool*>(flag) = true;
      return -1;
    };
    hdf5_checked(H5Pset_elink_cb(access, refuse, &leaves));
    const hid_t opened = H5Oopen(group(), name.c_str(), access);
    if (leaves) fail_io("is a link that leaves the file; open the other file itself");
    Hdf5Handle object(opened);
    if (H5Iget_type(object) == H5I_DATASET) return std::make_unique<Hdf5Array>(std::move(object));
    if (H5Iget_type(object) != H5I_GROUP) fail_io("is a named type, and not an array");
    return std::make_unique<Hdf5Group>(std::move(object));
  }

 private:
  // A reader keeps root groups between samples, where the host may call H5close.
  hid_t group() const {
    if (group_.was_closed() && !path_.empty()) group_ = open_root_group(path_);
    return group_;
  }

  mutable Hdf5Handle group_;
  std::string path_;
};

}  // namespace

std::unique_ptr<StoreNode> open_hdf5(const std::string& path) {
  require_one_hdf5();
  const Hdf5Lock lock;
  return std::make_unique<Hdf5Group>(open_root_group(path), std::filesystem::absolute(path));
}

}  // namespace shardtensor::internal

#endif
