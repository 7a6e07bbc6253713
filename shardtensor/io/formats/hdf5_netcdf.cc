#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_netcdf.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <array>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/hdf5_metadata.h"
#include "shardtensor/io/formats/hdf5_virtual.h"

namespace shardtensor::internal {
namespace {

bool is_dimension_scale(hid_t dataset) {
  return hdf5_attribute_of(dataset, "CLASS") == "DIMENSION_SCALE";
}

// Returns the address of the scale of each dimension, or an empty list unless all have one.
std::vector<uint64_t> dimension_scales_of(hid_t dataset, int ndim) {
  constexpr const char* kName = "DIMENSION_LIST";
  if (hdf5_checked(H5Aexists(dataset, kName)) == 0) return {};
  const Hdf5Handle attribute(H5Aopen(dataset, kName, H5P_DEFAULT));
  const Hdf5Handle type(H5Aget_type(attribute));
  if (H5Tget_class(type) != H5T_VLEN ||
      H5Tget_class(Hdf5Handle(H5Tget_super(type))) != H5T_REFERENCE ||
      H5Tget_size(Hdf5Handle(H5Tget_super(type))) != sizeof(uint64_t) ||
      H5Sget_simple_extent_npoints(Hdf5Handle(H5Aget_space(attribute))) != ndim)
    return {};
  std::array<hvl_t, kMaxDims> lists = {};
  hdf5_checked(H5Aread(attribute, type, lists.data()));
  std::vector<uint64_t> addresses;
  for (const hvl_t& list : lists) {
    // A reference is its object's address. Of several scales, libnetcdf takes the last.
    if (list.len > 0) addresses.push_back(static_cast<const uint64_t*>(list.p)[list.len - 1]);
    H5free_memory(list.p);
  }
  return std::ssize(addresses) == ndim ? addresses : std::vector<uint64_t>();
}

// A link is safe to open if it is hard, and a damaged name does not make it a longer path.
bool is_plain_hard_link(const Hdf5Link& link) {
  return link.type == H5L_TYPE_HARD && link.name.find('/') == std::string::npos;
}

// A damaged member reports its own problem when it is opened, and the others stay readable.
void unless_damaged(absl::FunctionRef<void()> scan_member) {
  try {
    scan_member();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kIo) throw;
  }
}

class Netcdf4Scan {
 public:
  explicit Netcdf4Scan(Hdf5File& file) : file_(file) { add_group("", file.root(), 0); }

  Netcdf4Index index() && {
    for (Dataset& dataset : datasets_) find_dimensions(dataset);
    std::map<std::string, std::map<std::string, NetcdfVariable*>> groups;
    for (const Dataset& dataset : datasets_) {
      NetcdfVariable& variable = index_.variables[joined_key(dataset.group, dataset.link)];
      variable = {.shape = dataset.shape, .is_char = dataset.is_char};
      for (int dim = 0; dim < std::ssize(dataset.scales); ++dim) {
        const Dimension& dimension = dimensions_.at(dataset.scales[dim]);
        variable.dimension_names.push_back(dimension.name);
        if (dimension.is_unlimited) variable.shape[dim] = dimension.length;
      }
      groups[dataset.group][netcdf4_name_of(dataset.link)] = &variable;
    }
    for (const auto& [path, variables] : groups) find_joined_dimensions(variables);
    index_.has_dimensions = !dimensions_.empty();
    return std::move(index_);
  }

 private:
  // A listing refuses groups that lie deeper than this.
  static constexpr int kMaxDepth = 32;

  struct Dimension {
    std::string name;
    bool is_unlimited = false;
    // An unlimited dimension is as long as the longest of its variables.
    int64_t length = 0;
  };

  struct Dataset {
    std::string group;
    std::string link;
    Shape shape = {};
    bool is_char = false;
    // These are the addresses of the dimensions' scales.
    std::vector<uint64_t> scales = {};
    // Recent writers list the dimensions' numbers too. A scale of several dimensions has only
    // those.
    Json dimension_ids = {};
  };

  void add_group(const std::string& path, hid_t group, int depth) {
    for (const Hdf5Link& link : hdf5_links_of(group)) {
      if (!is_plain_hard_link(link) || !visited_.insert(link.value).second) continue;
      unless_damaged([&] {
        const std::string key = joined_key(path, link.name);
        const Hdf5Handle object = file_.open_object(key);
        const H5I_type_t kind = H5Iget_type(object);
        if (kind == H5I_DATASET) add_dataset(path, link, object);
        if (kind == H5I_GROUP && depth < kMaxDepth) add_group(key, object, depth + 1);
        if (kind == H5I_DATATYPE) index_.hidden.insert(key);
      });
    }
  }

  void add_dataset(const std::string& group, const Hdf5Link& link, hid_t object) {
    const Hdf5Handle space = hdf5_space_of(object);
    const Hdf5Handle type(H5Dget_type(object));
    Dataset dataset = {.group = group,
                       .link = link.name,
                       .shape = hdf5_shape_in(space),
                       .is_char = H5Tget_class(type) == H5T_STRING && H5Tget_size(type) == 1};
    if (dataset.shape.empty() || !is_dimension_scale(object)) {
      dataset.dimension_ids = hdf5_attribute_of(object, "_Netcdf4Coordinates");
      // The list of scales is in the file's heap, on which HDF5 can crash if it is damaged.
      if (!dataset.dimension_ids.is_array())
        dataset.scales = dimension_scales_of(object, dataset.shape.size());
      datasets_.push_back(std::move(dataset));
      return;
    }
    std::array<hsize_t, kMaxDims> limits = {};
    hdf5_checked(H5Sget_simple_extent_dims(space, nullptr, limits.data()));
    dimensions_[link.value] = {.name = link.name, .is_unlimited = limits[0] == H5S_UNLIMITED};
    if (const Json id = hdf5_attribute_of(object, "_Netcdf4Dimid"); id.is_number_integer()) {
      const auto [place, is_new] = scales_by_id_.emplace(id.get<int64_t>(), link.value);
      // A number that two scales share stands for neither. No object has the address 0.
      if (!is_new) place->second = 0;
    }
    const Json role = hdf5_attribute_of(object, "NAME");
    if (role.is_string() && role.get<std::string>().starts_with(
                                "This is a netCDF dimension but not a netCDF variable.")) {
      index_.hidden.insert(joined_key(group, link.name));
      return;
    }
    if (dataset.shape.size() == 1) {
      dataset.scales = {link.value};
    } else {
      dataset.dimension_ids = hdf5_attribute_of(object, "_Netcdf4Coordinates");
    }
    datasets_.push_back(std::move(dataset));
  }

  void find_dimensions(Dataset& dataset) {
    for (const Json& id : dataset.dimension_ids) {
      if (id.is_number_integer() && scales_by_id_.contains(id.get<int64_t>()))
        dataset.scales.push_back(scales_by_id_.at(id.get<int64_t>()));
    }
    const auto has_all_scales = [&] {
      return std::ssize(dataset.scales) == dataset.shape.size() &&
             std::ranges::all_of(dataset.scales,
                                 [&](uint64_t scale) { return dimensions_.contains(scale); });
    };
    if (!has_all_scales() && dataset.dimension_ids.is_array()) {
      unless_damaged([&] {
        dataset.scales = dimension_scales_of(
            file_.open_object(joined_key(dataset.group, dataset.link)), dataset.shape.size());
      });
    }
    if (!has_all_scales()) dataset.scales.clear();
    for (int dim = 0; dim < std::ssize(dataset.scales); ++dim) {
      int64_t& length = dimensions_.at(dataset.scales[dim]).length;
      length = std::max(length, dataset.shape[dim]);
    }
  }

  Hdf5File& file_;
  std::set<uint64_t> visited_;
  // The key is the address of the dimension's scale.
  std::map<uint64_t, Dimension> dimensions_;
  std::map<int64_t, uint64_t> scales_by_id_;
  std::vector<Dataset> datasets_;
  Netcdf4Index index_;
};

std::shared_ptr<const Netcdf4Index> scan_once(Hdf5File& file) {
  if (file.cache().scanned == nullptr) {
    auto index = std::make_shared<const Netcdf4Index>(Netcdf4Scan(file).index());
    file.cache().scanned = std::move(index);
  }
  return file.cache().scanned;
}

bool is_netcdf4_file(Hdf5File& file) {
  for (const char* mark : {"_NCProperties", "_nc3_strict"}) {
    if (hdf5_checked(H5Aexists(file.root(), mark)) > 0) return true;
  }
  // Before release 4.4.1, libnetcdf left no mark. But it has always kept the order of its links,
  // which other writers seldom do.
  unsigned order = 0;
  hdf5_checked(H5Pget_link_creation_order(Hdf5Handle(H5Gget_create_plist(file.root())), &order));
  return order != 0 && scan_once(file)->has_dimensions;
}

}  // namespace

std::shared_ptr<const Netcdf4Index> netcdf4_index_of(Hdf5File& file) {
  if (!file.cache().is_netcdf) file.cache().is_netcdf = is_netcdf4_file(file);
  return file.cache().is_netcdf == true ? scan_once(file) : nullptr;
}

std::vector<std::string> names_of_scales(const Hdf5Location& place, hid_t dataset) {
  if (hdf5_checked(H5Aexists(dataset, "DIMENSION_LIST")) == 0 && !is_dimension_scale(dataset))
    return {};
  const std::shared_ptr<const Netcdf4Index> index = scan_once(*place.file);
  const auto found = index->variables.find(place.path);
  return found != index->variables.end() ? found->second.dimension_names
                                         : std::vector<std::string>();
}

std::string netcdf4_name_of(const std::string& link) {
  return std::string(absl::StripPrefix(link, kNonCoordinatePrefix));
}

// These are the constants NC_FILL_BYTE to NC_FILL_DOUBLE of netcdf.h.
Scalar default_netcdf_fill(DType dtype) {
  constexpr double kReal = 9.9692099683868690e+36;
  for (const Scalar& value :
       {Scalar(int8_t{-127}), Scalar(int16_t{-32767}), Scalar(int32_t{-2147483647}),
        Scalar(int64_t{-9223372036854775806}), Scalar(uint8_t{255}), Scalar(uint16_t{65535}),
        Scalar(uint32_t{4294967295}), Scalar(uint64_t{18446744073709551614U}),
        Scalar(static_cast<float>(kReal)), Scalar(kReal)}) {
    if (value.dtype() == dtype) return value;
  }
  return Scalar().to(dtype, "");
}

}  // namespace shardtensor::internal

#endif
