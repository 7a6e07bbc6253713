#pragma once

#include <cstdint>
#include <ostream>
#include <string>

namespace shardtensor {

enum class DeviceType : uint8_t { kCpu, kCuda };

/// A device says where a tensor's memory is: on the CPU, or on one GPU.
struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int gpu) { return {DeviceType::kCuda, gpu}; }

  bool is_cpu() const { return type == DeviceType::kCpu; }

  friend bool operator==(const Device&, const Device&) = default;
};

/// Formats a device as "cpu" or, for instance, "cuda:1".
inline std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index);
}

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return out << to_string(device);
}

}  // namespace shardtensor
