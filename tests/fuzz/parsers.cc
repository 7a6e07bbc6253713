// This file is libFuzzer's entry to the parsers that are our own. SHARDTENSOR_FUZZ names one; see
// tools/fuzz.

#include <cstdlib>
#include <fstream>
#include <map>

#include "examples/series/table.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/data/attributes.h"
#include "shardtensor/io/data/stl.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/io/formats/flat_group.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/recognition.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/formats/zarr_consolidated.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/series/vtk_collection.h"
#include "shardtensor/io/store.h"

namespace {

using namespace shardtensor;
using namespace shardtensor::internal;

// Returns a small box at the far corner of an array, which may claim to be huge.
Box corner_of(const Shape& shape) {
  Box box = whole(shape);
  for (int dim = 0; dim < shape.size(); ++dim) {
    box.shape[dim] = std::min<int64_t>(shape[dim], shape.size() > 4 ? 2 : 9);
    box.offset[dim] = shape[dim] - box.shape[dim];
  }
  return box;
}

void read_corner(const StoreNode& array) {
  const Box box = corner_of(array.entry().shape);
  array.read(box, Tensor::empty(box.shape, array.entry().dtype).region());
}

void fuzz_npy(const std::string& input) {
  const std::span bytes = std::as_bytes(std::span(input));
  if (recognize_format(MemoryBytes(bytes)) != FileFormat::kNpy) return;
  if (const std::optional<TextArray> array = read_npy_texts(MemoryBytes(bytes)))
    return check_texts(array->texts);
  read_corner(*open_npy(std::make_unique<MemoryBytes>(bytes)));
}

// The input is TensorDict's meta.json, which is put beside one file of values.
void fuzz_memmaps(const std::string& input) {
  std::ofstream("meta.json", std::ios::binary) << input;
  std::ofstream("x.memmap", std::ios::binary) << std::string(24, 'x');
  const std::unique_ptr<StoreNode> group = open_stored(".");
  for (const StoredEntry& entry : entries_of(*group)) {
    if (entry.is_array && entry.problem.empty()) read_corner(*open_below(*group, entry.name));
  }
}

// This is an array of zeros with any attributes.
class ZerosWithAttributes final : public StoreNode {
 public:
  ZerosWithAttributes(const Json& attributes, DType dtype) {
    entry_ = {"", true, "HDF5", text_of(attributes), {3}, dtype};
  }
  void read(const Box& /*box*/, const Region& to) const override {
    std::fill_n(to.data, to.bytes(), std::byte());
  }
};

void fuzz_attribute(const std::string& input) {
  auto array = std::make_unique<ZerosWithAttributes>(
      parse_object(input, ""), static_cast<DType>(input.size() % kDTypeCount));
  attributes_for_zarr3(array->entry());
  read_corner(*decoded_unless(/*raw=*/false, std::move(array)));
  const std::string attributes = text_of(parse_object(input, ""));
  for (const std::string& name : attribute_names(attributes)) attribute_tensor(attributes, name);
}

// The input is the metadata of either Zarr version or of a checkpoint, then a NUL, and then a
// chunk.
void fuzz_zarr(const std::string& input) {
  const std::string text = input.substr(0, input.find('\0'));
  if (is_manifest(text)) parse_manifest(text);
  if (text.find("consolidated_format") != std::string::npos) parse_consolidated2(text);
  if (text.find("consolidated_metadata") != std::string::npos) parse_consolidated3(text);
  const ZarrMetadata metadata =
      text.find("node_type") != std::string::npos ? parse_zarr3(text) : parse_zarr2(text, "{}");
  if (!metadata.entry.is_array || text.size() == input.size() ||
      metadata.entry.chunks.numel() > 1 << 22)
    return;
  const Box box = corner_of(metadata.entry.chunks);
  metadata.coding.read(MemoryBytes(std::as_bytes(std::span(input).subspan(text.size() + 1))), box,
                       Tensor::empty(box.shape, metadata.coding.fill.dtype()).region());
}

// An input that starts with a brace is a header, a NUL and the data. With no NUL it is an index,
// which is put beside one sound file. Any other input is a whole file.
void fuzz_safetensors(const std::string& input) {
  const auto framed = [](const std::string& header, const std::string& data) {
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
  };
  const size_t end = std::min(input.find('\0'), input.size());
  const std::string bytes = input.starts_with('{') && end < input.size()
                                ? framed(input.substr(0, end), input.substr(end + 1))
                                : input;
  std::unique_ptr<StoreNode> root;
  if (input.starts_with('{') && end == input.size()) {
    std::ofstream("a.index.json", std::ios::binary) << input;
    if (!std::ifstream("a.safetensors"))
      std::ofstream("a.safetensors", std::ios::binary)
          << framed(R"({"x":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}})", "1234");
    root = open_safetensors_index("a.index.json");
  } else {
    root = open_safetensors(std::make_unique<MemoryBytes>(std::as_bytes(std::span(bytes))));
  }
  // Every tensor has to be a member, whatever its name.
  size_t tensors = 0;
  for (const StoredEntry& entry : entries_of(*root)) {
    if (entry.is_array) read_corner(*open_below(*root, entry.name));
    if (entry.is_array || !entry.problem.empty()) ++tensors;
  }
  if (tensors != dynamic_cast<const FlatGroup&>(*root).arrays().names.size()) std::abort();
}

void fuzz_netcdf(const std::string& input) {
  if (!input.starts_with("CDF")) return;
  std::ofstream("input.nc", std::ios::binary) << input;
  const std::unique_ptr<StoreNode> group = open_stored("input.nc");
  for (const StoredEntry& entry : entries_of(*group)) {
    if (entry.is_array && entry.problem.empty()) read_corner(*open_below(*group, entry.name));
  }
}

void fuzz_pvd(const std::string& input) {
  VtkCollection("run_vtk", "step.pvti").parse(MemoryBytes(std::as_bytes(std::span(input))));
}

void fuzz_csv(const std::string& input) {
  std::ofstream("input.csv", std::ios::binary) << input;
  examples::read_csv("input.csv");
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::map<std::string, void (*)(const std::string&)> kParsers = {
      {"csv", fuzz_csv},
      {"attribute", fuzz_attribute},
      {"memmaps", fuzz_memmaps},
      {"netcdf", fuzz_netcdf},
      {"npy", fuzz_npy},
      {"pvd", fuzz_pvd},
      {"safetensors", fuzz_safetensors},
      {"stl", [](const std::string& input) { parse_stl(input); }},
      {"zarr", fuzz_zarr}};
  static const char* const kName = std::getenv("SHARDTENSOR_FUZZ");
  try {
    kParsers.at(kName != nullptr ? kName : "")({data, size});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that is how bad input ends.
  }
  return 0;
}
