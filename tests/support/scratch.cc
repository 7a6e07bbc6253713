#include "tests/support/scratch.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor::test {

Scratch::Scratch(const World& world) : world_(world) {
  const char* parent = std::getenv("TEST_TMPDIR");
  std::string pattern = std::string(parent != nullptr ? parent : "/tmp") + "/scratch.XXXXXX";
  const bool is_made = world.rank() == 0 && mkdtemp(pattern.data()) != nullptr;
  path_ = internal::gather_texts(world.state().control(), "Scratch",
                                 is_made ? pattern : "/nonexistent")[0];
}

Scratch::~Scratch() {
  internal::error_from([&] { once([&] { std::filesystem::remove_all(path_); }); });
}

void Scratch::once(const std::function<void()>& fn) const {
  world_.agree([] {});
  world_.agree([&] {
    if (world_.rank() == 0) fn();
  });
}

void Scratch::put(const std::string& name, const std::string& bytes) const {
  once([&] {
    std::filesystem::create_directories(std::filesystem::path(*this / name).parent_path());
    std::ofstream(*this / name, std::ios::binary) << bytes;
  });
}

std::string Scratch::get(const std::string& name) const {
  return (std::ostringstream() << std::ifstream(*this / name, std::ios::binary).rdbuf()).str();
}

}  // namespace shardtensor::test
