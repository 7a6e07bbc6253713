#include "shardtensor/base/dtype.h"

#include <array>
#include <ostream>

#include "shardtensor/base/util/fail.h"

namespace shardtensor {
namespace {

using internal::Kind;

struct DTypeInfo {
  const char* name;
  Kind kind;
};

constexpr std::array<DTypeInfo, internal::kDTypeCount> kDTypeInfos = {{
    {"bool", Kind::kBool},
    {"int8", Kind::kSigned},
    {"int16", Kind::kSigned},
    {"int32", Kind::kSigned},
    {"int64", Kind::kSigned},
    {"uint8", Kind::kUnsigned},
    {"uint16", Kind::kUnsigned},
    {"uint32", Kind::kUnsigned},
    {"uint64", Kind::kUnsigned},
    {"float16", Kind::kFloat},
    {"bfloat16", Kind::kFloat},
    {"float32", Kind::kFloat},
    {"float64", Kind::kFloat},
    {"complex64", Kind::kComplex},
    {"complex128", Kind::kComplex},
}};

const DTypeInfo& info_of(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  if (index >= kDTypeInfos.size()) internal::fail_argument("%d is not a DType", index);
  return kDTypeInfos[index];
}

}  // namespace

std::string to_string(DType dtype) { return info_of(dtype).name; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

namespace internal {

Kind kind_of(DType dtype) { return info_of(dtype).kind; }

DType widest(DType dtype) {
  switch (kind_of(dtype)) {
    case Kind::kUnsigned:
      return DType::kUInt64;
    case Kind::kFloat:
      return DType::kFloat64;
    case Kind::kComplex:
      return DType::kComplex128;
    default:
      return DType::kInt64;
  }
}

DType parse_dtype(std::string_view name) {
  std::string names;
  for (int index = 0; index < kDTypeCount; ++index) {
    if (name == kDTypeInfos[index].name) return static_cast<DType>(index);
    names += std::string(index == 0 ? "" : ", ") + kDTypeInfos[index].name;
  }
  fail_argument("unknown dtype \"%s\"; use one of %s", std::string(name), names);
}

}  // namespace internal
}  // namespace shardtensor
