#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NETCDF

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/flat_group.h"
#include "shardtensor/io/formats/netcdf_conventions.h"
#include "shardtensor/io/formats/netcdf_header.h"
#include "shardtensor/io/formats/netcdf_library.h"
#include "shardtensor/io/formats/staged_read.h"
#include "shardtensor/io/store.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

// Throws for characters, as for the texts of any other format.
DType dtype_of_netcdf_type(nc_type type) {
  constexpr std::array kCodes = {"i1", "text", "i2", "i4", "f4", "f8",
                                 "u1", "u2",   "u4", "i8", "u8"};
  NpyHeader elements;
  parse_npy_type(kCodes.at(type - NC_BYTE), elements);
  return elements.dtype;
}

template <typename Number>
std::vector<Number> widened_netcdf_numbers(const Region& stored) {
  std::vector<Number> numbers(stored.shape.numel());
  if (!numbers.empty())
    cast(compact_region(numbers.data(), dtype_of<Number>(), stored.shape), stored);
  return numbers;
}

Json json_of_netcdf_numbers(const Region& stored) {
  Json list = Json::array();
  if (is_inexact(stored.dtype)) {
    for (const double value : widened_netcdf_numbers<double>(stored))
      list.push_back(json_of_real(value));
  } else if (stored.dtype == DType::kUInt64) {
    list = widened_netcdf_numbers<uint64_t>(stored);
  } else {
    list = widened_netcdf_numbers<int64_t>(stored);
  }
  return list.size() == 1 ? Json(list[0]) : list;
}

// This is an open file, both as bytes and in libnetcdf. The group and its variables share it.
class ClassicNetcdfFile final : public ByteSource {
 public:
  explicit ClassicNetcdfFile(const std::string& path)
      : descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_.number() < 0) fail_system("cannot be opened");
    size_ = present_size();
    needed_size_ = check_netcdf_header(*this);
    // libnetcdf takes some paths for URLs, and rewrites others. This name is safe from both, and
    // leads to the very file that has been checked.
    const std::string name = absl::StrFormat("/proc/self/fd/%d", descriptor_.number());
    // By default libnetcdf reads in the file system's blocks, which may have many megabytes.
    size_t block_bytes = 32 << 10;
    const NetcdfLock netcdf;
    netcdf.check(netcdf->open(name.c_str(), NC_NOWRITE, &block_bytes, &id_));
  }
  ClassicNetcdfFile(const ClassicNetcdfFile&) = delete;
  ClassicNetcdfFile& operator=(const ClassicNetcdfFile&) = delete;
  ~ClassicNetcdfFile() override { NetcdfLock()->close(id_); }

  int id() const { return id_; }
  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> into) const override {
    const int64_t got = descriptor_.read(offset, into);
    if (got < 0) fail_system("cannot be read");
    if (got < std::ssize(into)) fail_shortened();
  }

  // Reads a box of a variable into compact memory.
  void read_variable(int variable, const Box& box, void* into) const {
    if (box.empty()) return;
    std::array<size_t, kMaxDims> start = {};
    std::array<size_t, kMaxDims> count = {};
    std::ranges::copy(box.offset, start.begin());
    std::ranges::copy(box.shape, count.begin());
    const NetcdfLock netcdf;
    netcdf.check(netcdf->get_vara(id_, variable, start.data(), count.data(), into));
    if (present_size() < needed_size_) fail_shortened();
  }

  Json attributes_of(int variable) const {
    const NetcdfLock netcdf;
    int count = 0;
    netcdf.check(netcdf->inq_varnatts(id_, variable, &count));
    Json attributes = Json::object();
    for (int index = 0; index < count; ++index) {
      std::array<char, NC_MAX_NAME + 1> name = {};
      netcdf.check(netcdf->inq_attname(id_, variable, index, name.data()));
      attributes[name.data()] = attribute_value(netcdf, variable, name.data());
    }
    if (variable != NC_GLOBAL) attributes.erase(kRoundingAttribute);
    return attributes;
  }

 private:
  [[noreturn]] static void fail_shortened() {
    fail_io("became shorter while it was read; try again");
  }

  int64_t present_size() const {
    struct stat status = {};
    if (fstat(descriptor_.number(), &status) != 0) fail_system("cannot be read");
    return status.st_size;
  }

  Json attribute_value(const NetcdfLock& netcdf, int variable, const char* name) const {
    nc_type type = NC_NAT;
    size_t count = 0;
    // libnetcdf lists names that are not UTF-8, but cannot look them up.
    if (netcdf->inq_att(id_, variable, name, &type, &count) != NC_NOERR) return {};
    if (type == NC_CHAR) {
      std::string text(count, '\0');
      netcdf.check(netcdf->get_att(id_, variable, name, text.data()));
      std::erase(text, '\0');
      return text;
    }
    if (count > kMaxAttributeValues) return {};
    std::vector<uint64_t> words(count + 1);
    netcdf.check(netcdf->get_att(id_, variable, name, words.data()));
    return json_of_netcdf_numbers(
        compact_region(words.data(), dtype_of_netcdf_type(type), {count}));
  }

  FileDescriptor descriptor_;
  int64_t size_ = 0;
  int64_t needed_size_ = 0;
  int id_ = -1;
};

struct ClassicVariable : NetcdfVariable {
  int id = 0;
  nc_type type = NC_NAT;
  bool has_too_many_dimensions = false;
};

class ClassicNetcdfArray final : public StoreNode {
 public:
  ClassicNetcdfArray(std::shared_ptr<const ClassicNetcdfFile> file, const ClassicVariable& variable,
                     const std::string& format)
      : file_(std::move(file)), id_(variable.id) {
    entry_ = {.name = "",
              .is_array = true,
              .format = format,
              .attributes = text_of(file_->attributes_of(id_)),
              .shape = variable.shape,
              .dtype = dtype_of_netcdf_type(variable.type),
              .dimension_names = variable.dimension_names};
    check_shape("cannot be loaded", entry_.shape, item_size(entry_.dtype));
  }

  void read(const Box& box, const Region& to) const override {
    read_through_compact(box, to, [&](const Box& part, const Region& compact) {
      file_->read_variable(id_, part, compact.data);
    });
  }

  DType attribute_dtype(const std::string& name) const override {
    const NetcdfLock netcdf;
    nc_type type = NC_NAT;
    netcdf.check(netcdf->inq_att(file_->id(), id_, name.c_str(), &type, nullptr));
    return dtype_of_netcdf_type(type);
  }

 private:
  std::shared_ptr<const ClassicNetcdfFile> file_;
  int id_;
};

class ClassicNetcdfVariables {
 public:
  explicit ClassicNetcdfVariables(const std::string& path)
      : file_(std::make_shared<const ClassicNetcdfFile>(path)) {
    const NetcdfLock netcdf;
    int format = 0;
    netcdf.check(netcdf->inq_format(file_->id(), &format));
    format_ = format == NC_FORMAT_CLASSIC        ? "NetCDF classic"
              : format == NC_FORMAT_64BIT_OFFSET ? "NetCDF 64-bit offset"
                                                 : "NetCDF CDF-5";
    int count = 0;
    netcdf.check(netcdf->inq_nvars(file_->id(), &count));
    for (int id = 0; id < count; ++id) add_variable(netcdf, id);
    std::map<std::string, NetcdfVariable*> all;
    for (auto& [name, variable] : variables_) all[name] = &variable;
    find_joined_dimensions(all);
  }

  static FlatArrays arrays_of(const std::string& path) {
    const auto all = std::make_shared<const ClassicNetcdfVariables>(path);
    return {
        .format = all->format_,
        .attributes = text_of(all->file_->attributes_of(NC_GLOBAL)),
        .names = names_in_map(all->variables_),
        .open = [all](const std::string& name) { return all->open(all->variables_.at(name)); },
        .read_texts =
            [all](const std::string& name) { return all->read_texts(all->variables_.at(name)); }};
  }

 private:
  std::unique_ptr<StoreNode> open(const ClassicVariable& variable) const {
    if (variable.has_too_many_dimensions)
      fail_io("has more than %d dimensions; reshape it", kMaxDims);
    return std::make_unique<ClassicNetcdfArray>(file_, variable, format_);
  }

  std::optional<TextArray> read_texts(const ClassicVariable& variable) const {
    if (!variable.is_char || variable.has_too_many_dimensions) return {};
    check_size_of_stored_texts(variable, 1);
    std::string characters(variable.shape.numel(), '\0');
    file_->read_variable(variable.id, whole(variable.shape), characters.data());
    return texts_of_variable(variable, format_, file_->attributes_of(variable.id),
                             joined_characters(variable, characters));
  }

  void add_variable(const NetcdfLock& netcdf, int id) {
    ClassicVariable variable;
    std::array<char, NC_MAX_NAME + 1> name = {};
    std::array<int, NC_MAX_VAR_DIMS> dimensions = {};
    int ndim = 0;
    netcdf.check(netcdf->inq_var(file_->id(), id, name.data(), &variable.type, &ndim,
                                 dimensions.data(), nullptr));
    variable.id = id;
    variable.is_char = variable.type == NC_CHAR;
    variable.has_too_many_dimensions = ndim > kMaxDims;
    for (int dim = 0; dim < ndim && !variable.has_too_many_dimensions; ++dim) {
      std::array<char, NC_MAX_NAME + 1> dimension = {};
      size_t length = 0;
      netcdf.check(netcdf->inq_dim(file_->id(), dimensions[dim], dimension.data(), &length));
      variable.shape.push_back(static_cast<int64_t>(length));
      variable.dimension_names.emplace_back(dimension.data());
    }
    if (!variables_.emplace(name.data(), std::move(variable)).second)
      fail_io("has two variables named %s; write or copy it again", in_quotes(name.data()));
  }

  std::shared_ptr<const ClassicNetcdfFile> file_;
  std::string format_;
  std::map<std::string, ClassicVariable> variables_;
};

}  // namespace

std::unique_ptr<StoreNode> open_classic_netcdf(const std::string& path) {
  return std::make_unique<FlatGroup>(ClassicNetcdfVariables::arrays_of(path));
}

}  // namespace shardtensor::internal

#endif
