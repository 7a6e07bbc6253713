#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include <algorithm>

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/hdf5_metadata.h"
#include "shardtensor/io/formats/hdf5_netcdf.h"
#include "shardtensor/io/formats/hdf5_texts.h"
#include "shardtensor/io/formats/hdf5_virtual.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {
namespace {

// Describes any object of a file, as NetCDF sees it if the file is NetCDF-4.
struct Hdf5Object {
  explicit Hdf5Object(Hdf5Location place)
      : location(std::move(place)),
        handle(location.open()),
        netcdf(netcdf4_index_of(*location.file)) {}

  const char* format() const { return netcdf != nullptr ? "NetCDF-4" : "HDF5"; }
  Json attributes() const { return hdf5_attributes_of(handle, netcdf != nullptr); }

  const NetcdfVariable* variable() const {
    return netcdf != nullptr && netcdf->variables.contains(location.path)
               ? &netcdf->variables.at(location.path)
               : nullptr;
  }

  Hdf5Location location;
  Hdf5Handle handle;
  std::shared_ptr<const Netcdf4Index> netcdf;
};

class Hdf5Array final : public StoreNode {
 public:
  explicit Hdf5Array(Hdf5Object object)
      : object_(std::move(object)), elements_(open_hdf5_elements(object_.location)) {
    entry_ = elements_->entry();
    entry_.format = object_.format();
    entry_.attributes = text_of(object_.attributes());
    const NetcdfVariable* variable = object_.variable();
    if (variable == nullptr) {
      entry_.dimension_names = names_of_scales(object_.location, object_.handle);
      return;
    }
    entry_.dimension_names = variable->dimension_names;
    if (variable->shape == entry_.shape) return;
    entry_.shape = variable->shape;
    check_shape("cannot be loaded", entry_.shape, item_size(entry_.dtype));
    padding_ = hdf5_fill_value_of(object_.handle).value_or(default_netcdf_fill(entry_.dtype));
  }

  void read(const Box& box, const Region& to) const override {
    if (box.empty()) return;
    const Box stored = intersect(box, whole(elements_->entry().shape));
    if (stored != box) fill(to, padding_);
    if (!stored.empty()) elements_->read(stored, to.subregion(relative_to(stored, box.offset)));
  }

  DType attribute_dtype(const std::string& name) const override {
    const Hdf5Lock lock;
    const Hdf5Handle attribute(H5Aopen(object_.handle, name.c_str(), H5P_DEFAULT));
    return hdf5_elements_of(Hdf5Handle(H5Aget_type(attribute))).dtype;
  }

 private:
  Hdf5Object object_;
  std::unique_ptr<StoreNode> elements_;
  // This is the value of the records that other variables have and this one lacks.
  Scalar padding_;
};

// A group keeps no handle, so that it outlasts the host's call of H5close.
class Hdf5Group final : public StoreNode {
 public:
  explicit Hdf5Group(const Hdf5Object& object) : location_(object.location) {
    entry_.format = object.format();
    entry_.attributes = text_of(object.attributes());
  }

  std::vector<std::string> members() const override {
    const Hdf5Lock lock;
    const Hdf5Object group(location_);
    std::vector<std::string> names;
    for (const Hdf5Link& link : hdf5_links_of(group.handle)) {
      if (group.netcdf == nullptr) {
        names.push_back(link.name);
      } else if (!group.netcdf->hidden.contains(key_of(link.name))) {
        const bool is_variable = group.netcdf->variables.contains(key_of(link.name));
        names.push_back(is_variable ? netcdf4_name_of(link.name) : link.name);
      }
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    const Hdf5Lock lock;
    std::optional<Hdf5Object> member = find(name);
    if (!member) return nullptr;
    const H5I_type_t kind = H5Iget_type(member->handle);
    if (kind == H5I_DATASET) return std::make_unique<Hdf5Array>(std::move(*member));
    if (kind != H5I_GROUP) fail_io("is a named type, and not an array");
    return std::make_unique<Hdf5Group>(*member);
  }

  std::optional<TextArray> read_texts(const std::string& name) const override {
    std::optional<Hdf5Object> member;
    NetcdfVariable variable;
    Json attributes;
    {
      const Hdf5Lock lock;
      try {
        member = find(name);
      } catch (const Error&) {
        // A broken link holds no texts, and `open` tells what is wrong with it.
        return {};
      }
      if (!member || H5Iget_type(member->handle) != H5I_DATASET ||
          H5Tget_class(Hdf5Handle(H5Dget_type(member->handle))) != H5T_STRING)
        return {};
      variable = member->variable() != nullptr
                     ? *member->variable()
                     : NetcdfVariable{.shape = hdf5_shape_in(hdf5_space_of(member->handle))};
      attributes = member->attributes();
    }
    return texts_of_variable(variable, member->format(), attributes,
                             read_hdf5_texts(member->location, variable));
  }

 private:
  std::string key_of(const std::string& link) const { return joined_key(location_.path, link); }

  std::optional<Hdf5Object> find(std::string name) const {
    if (const auto netcdf = netcdf4_index_of(*location_.file)) {
      if (netcdf->variables.contains(key_of(kNonCoordinatePrefix + name)))
        name.insert(0, kNonCoordinatePrefix);
      if (netcdf->hidden.contains(key_of(name))) return std::nullopt;
    }
    std::optional<Hdf5Location> found = follow_hdf5_path(location_, name);
    if (!found) return std::nullopt;
    return Hdf5Object(std::move(*found));
  }

  Hdf5Location location_;
};

}  // namespace

std::unique_ptr<StoreNode> open_hdf5(const std::string& path) {
  require_one_hdf5();
  const Hdf5Lock lock;
  return std::make_unique<Hdf5Group>(Hdf5Object({std::make_shared<Hdf5File>(path)}));
}

}  // namespace shardtensor::internal

#endif
