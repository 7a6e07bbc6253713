#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NETCDF

#include "shardtensor/io/formats/netcdf_header.h"

#include <algorithm>
#include <array>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

// The header's grammar is in the NetCDF Users Guide, under "File Format Specifications".
class NetcdfHeaderCheck {
 public:
  explicit NetcdfHeaderCheck(const ByteSource& file) : file_(file) {
    const uint64_t version = next_word(4) & 0xff;
    count_bytes_ = version == 5 ? 8 : 4;
    offset_bytes_ = version == 1 ? 4 : 8;
  }

  int64_t needed_size() {
    const int64_t records = next_number(count_bytes_);
    if (count_bytes_ == 4 && records == UINT32_MAX)
      fail_io("was written as a stream, with no count of its records; write it to a file");
    for (int64_t left = next_list(kDimensionTag, kMaxItems); left > 0; --left) {
      skip_name();
      lengths_.push_back(next_number(count_bytes_));
    }
    skip_attributes();
    int64_t end_of_fixed = 0;
    int64_t end_of_first_record = 0;
    std::vector<int64_t> parts_of_record;
    for (int64_t left = next_list(kVariableTag, kMaxItems); left > 0; --left) {
      const Variable variable = next_variable();
      int64_t& end = variable.has_records ? end_of_first_record : end_of_fixed;
      end = std::max(end, sum(variable.begin, variable.bytes));
      if (variable.has_records) parts_of_record.push_back(variable.bytes);
    }
    end_of_fixed = std::max(end_of_fixed, position_);
    if (records == 0 || parts_of_record.empty()) return end_of_fixed;
    // The parts of a record are padded, unless there is only one.
    int64_t record = 0;
    for (const int64_t bytes : parts_of_record)
      record = sum(record, parts_of_record.size() == 1 ? bytes : round_up(bytes, 4));
    return std::max(end_of_fixed, sum(end_of_first_record, product(records - 1, record)));
  }

 private:
  static constexpr int64_t kDimensionTag = 10;
  static constexpr int64_t kVariableTag = 11;
  static constexpr int64_t kAttributeTag = 12;
  // This limits the dimensions, variables and attributes together.
  static constexpr int64_t kMaxItems = 200000;
  // libnetcdf finds an attribute by going through its whole list.
  static constexpr int64_t kMaxAttributes = 4096;
  // These two are NC_MAX_NAME and NC_MAX_VAR_DIMS.
  static constexpr int64_t kMaxNameBytes = 256;
  static constexpr int64_t kMaxVariableDims = 1024;
  // No sum of two numbers up to this one overflows.
  static constexpr int64_t kMaxNumber = int64_t{1} << 61;

  struct Variable {
    bool has_records = false;
    int64_t begin = 0;
    // For a variable with records, this counts one of them.
    int64_t bytes = 1;
  };

  [[noreturn]] void fail_header(const char* cause) const {
    fail_io("has a damaged header, with %s before byte %d; write or copy it again", cause,
            position_);
  }

  int64_t sum(int64_t a, int64_t b) const {
    if (a + b > kMaxNumber) fail_header("an absurd size");
    return a + b;
  }

  int64_t product(int64_t a, int64_t b) const {
    if (b != 0 && a > kMaxNumber / b) fail_header("an absurd size");
    return a * b;
  }

  void skip(int64_t bytes) {
    position_ += round_up(bytes, 4);
    if (position_ > file_.size()) fail_truncated("its header", position_, file_.size());
    if (position_ > kMaxMetadataBytes)
      fail_io("has a header of over %d bytes, which is the limit; move attributes to variables",
              kMaxMetadataBytes);
  }

  uint64_t next_word(int bytes) {
    const int64_t start = position_;
    skip(bytes);
    if (position_ > window_start_ + std::ssize(window_)) {
      constexpr int64_t kWindowBytes = 8192;
      window_start_ = start;
      window_.resize(std::min(kWindowBytes, file_.size() - start));
      file_.read(start, window_);
    }
    uint64_t word = 0;
    for (const std::byte byte : std::span(window_).subspan(start - window_start_, bytes))
      word = word << 8 | static_cast<uint64_t>(byte);
    return word;
  }

  int64_t next_number(int bytes) {
    const uint64_t word = next_word(bytes);
    if (word > kMaxNumber) fail_header("an absurd number");
    return static_cast<int64_t>(word);
  }

  // Returns the length of the list that starts here.
  int64_t next_list(int64_t wanted_tag, int64_t limit) {
    const int64_t tag = next_number(4);
    const int64_t count = next_number(count_bytes_);
    if (count > 0 && tag != wanted_tag) fail_header("an unknown tag");
    items_ += count;
    if (count > limit || items_ > kMaxItems)
      fail_io(
          "has a list of %d in its header, which is damaged or past the limits of %d attributes "
          "in one list and %d items in all; write or copy it again",
          count, kMaxAttributes, kMaxItems);
    return count;
  }

  // Returns the size of an element of the type that is named here.
  int64_t next_type() {
    constexpr std::array<int64_t, 11> kSizes = {1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8};
    const int64_t type = next_number(4);
    if (type < 1 || type > std::ssize(kSizes)) fail_header("an unknown type");
    return kSizes[type - 1];
  }

  void skip_name() {
    const int64_t length = next_number(count_bytes_);
    if (length < 1 || length > kMaxNameBytes) fail_header("a name of an impossible length");
    skip(length);
  }

  void skip_attributes() {
    for (int64_t left = next_list(kAttributeTag, kMaxAttributes); left > 0; --left) {
      skip_name();
      const int64_t item = next_type();
      skip(product(next_number(count_bytes_), item));
    }
  }

  Variable next_variable() {
    Variable variable;
    skip_name();
    const int64_t ndim = next_number(count_bytes_);
    if (ndim > kMaxVariableDims) fail_header("an absurd number of dimensions");
    for (int64_t dim = 0; dim < ndim; ++dim) {
      const int64_t id = next_number(count_bytes_);
      // The unlimited dimension has the length 0 here, and can only come first.
      if (id >= std::ssize(lengths_) || (lengths_[id] == 0 && dim > 0))
        fail_header("an impossible dimension");
      variable.has_records |= lengths_[id] == 0;
      variable.bytes = product(variable.bytes, std::max<int64_t>(lengths_[id], 1));
    }
    skip_attributes();
    variable.bytes = product(variable.bytes, next_type());
    // The stored size is redundant, and is wrong for large variables.
    skip(count_bytes_);
    variable.begin = next_number(offset_bytes_);
    if (offset_bytes_ == 4 && variable.begin > INT32_MAX) fail_header("a negative offset");
    return variable;
  }

  const ByteSource& file_;
  int64_t position_ = 0;
  std::vector<std::byte> window_;
  int64_t window_start_ = 0;
  int count_bytes_ = 4;
  int offset_bytes_ = 4;
  int64_t items_ = 0;
  std::vector<int64_t> lengths_;
};

}  // namespace

int64_t check_netcdf_header(const ByteSource& file) {
  const int64_t needed = NetcdfHeaderCheck(file).needed_size();
  if (needed > file.size()) fail_truncated("what its header describes", needed, file.size());
  return needed;
}

}  // namespace shardtensor::internal

#endif
