// Times a checkpoint of many small tensors, and checks what it reads back.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>

#include <chrono>
#include <filesystem>

#include "examples/common/program.h"
#include "shardtensor/io.h"

ABSL_FLAG(std::string, path, "checkpoint_bench.run", "where to save; it is removed afterwards");
ABSL_FLAG(int, tensors, 10000, "the number of tensors, each float32 [4, 16] and sharded by rows");

namespace shardtensor::tools {
namespace {

void time_checkpoint(const World& world) {
  const std::string path = absl::GetFlag(FLAGS_path);
  if (CheckpointReader::exists(world, path))
    throw Error(ErrorCode::kInvalidArgument, path + " exists; give another --path");
  const ShardSpec spec(DeviceMesh(world, {-1}), {4, 16}, {Shard(0)});
  nn::StateDict state;
  for (int number = 0; number < absl::GetFlag(FLAGS_tensors); ++number)
    state[std::to_string(number)] = full(spec, number, DType::kFloat32);
  const auto time = [&](const char* name, const std::function<void()>& step) {
    world.agree([] {});
    const auto start = std::chrono::steady_clock::now();
    step();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    if (world.rank() == 0) absl::PrintF("%-20s %7.3f s\n", name, seconds.count());
  };
  const auto save = [&] { CheckpointWriter(world).add("model", state).save(path); };
  time("save", save);
  time("save over the last", save);
  nn::StateDict restored;
  time("read as a state", [&] { restored = CheckpointReader(world, path).state("model", state); });
  time("read one by one", [&] {
    const CheckpointReader saved(world, path);
    for (const auto& [name, tensor] : state) saved.restore("model." + name, tensor);
  });
  ShardTensor wrong = zeros(spec, DType::kBool);
  for (const auto& [name, tensor] : restored)
    wrong = logical_or(wrong, logical_or(tensor != std::stoi(name), tensor != state.at(name)));
  const bool is_wrong = any(wrong).item<bool>();
  if (world.rank() == 0) std::filesystem::remove_all(path);
  if (is_wrong) throw Error(ErrorCode::kIo, "the values that were read are wrong");
}

}  // namespace
}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  return examples::run_program(examples::WorldKind::kLaunched, argc, argv,
                               "Times a checkpoint of many small tensors.",
                               shardtensor::tools::time_checkpoint);
}
