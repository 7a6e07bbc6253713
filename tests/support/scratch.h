#pragma once

#include <string>

#include "shardtensor/collectives/world.h"

namespace shardtensor::test {

/// A new folder, with the same path on all ranks. Making it is collective.
class Scratch {
 public:
  explicit Scratch(const World& world);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  /// Rank 0 runs `fn` while the others wait.
  void once(const std::function<void()>& fn) const;
  /// Likewise writes a file, and the folders on its way.
  void put(const std::string& name, const std::string& bytes) const;
  std::string get(const std::string& name) const;

 private:
  World world_;
  std::string path_;
};

}  // namespace shardtensor::test
