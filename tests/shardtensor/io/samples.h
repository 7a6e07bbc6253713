#pragma once

// Writes small data sets for the readers' tests, by the formats' descriptions.

#include <shardtensor/io.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "tests/support/scratch.h"
#include "tests/support/training.h"

namespace shardtensor::test {

using NamedArrays = std::map<std::string, Tensor>;

inline std::string bytes_in(const Tensor& tensor) {
  const Tensor compact = tensor.clone();
  return tensor.numel() == 0 ? ""
                             : std::string(static_cast<const char*>(compact.raw_data()),
                                           tensor.numel() * item_size(tensor.dtype()));
}

/// Writes arrays as a Zarr group, in chunks of three rows. Their names may have slashes.
inline void put_zarr_group(const Scratch& scratch, const std::string& name,
                           const NamedArrays& arrays, const std::string& attributes = "{}") {
  const auto put_group = [&](const std::string& key, const std::string& own) {
    scratch.put(key + "/zarr.json",
                R"({"zarr_format": 3, "node_type": "group", "attributes": )" + own + "}");
  };
  put_group(name, attributes);
  for (const auto& [key, tensor] : arrays) {
    const std::string path = std::string(name).append("/").append(key);
    for (size_t slash = path.find('/', name.size() + 1); slash != std::string::npos;
         slash = path.find('/', slash + 1))
      put_group(path.substr(0, slash), "{}");
    Shape chunks = tensor.shape();
    if (!chunks.empty()) chunks[0] = 3;
    scratch.once([&, &values = tensor] {
      save(scratch / path, replicated(values, DeviceMesh(World::alone(), {1})), {chunks});
    });
  }
}

/// Returns 0 if the kernel does not count them.
inline int64_t bytes_read_by_process() {
  std::string name;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> name >> bytes;
  return bytes;
}

/// Runs `fn` on every rank while no file can grow beyond `bytes`, as on a full disk.
inline void with_file_size_limit(const Scratch& scratch, rlim_t bytes,
                                 const std::function<void()>& fn) {
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  scratch.once([&] {
    const rlimit small = {bytes, before.rlim_max};
    EXPECT(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &small) == 0);
  });
  fn();
  scratch.once([&] { setrlimit(RLIMIT_FSIZE, &before); });
}

inline Values values_at(const nn::Value& field) {
  if (field.kind() == nn::Value::Kind::kTensor) return values_in(field.tensor());
  return field.plain().to(Device::cpu()).astype(DType::kFloat64).to_vector<double>();
}

}  // namespace shardtensor::test
