// Runs a pretrained GPT-2 whose parameters are spread over the ranks, and continues a sequence of
// token ids with the most likely token at each step.

#include <absl/flags/flag.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <shardtensor/shardtensor.h>

#include <string>
#include <vector>

#include "examples/common/program.h"
#include "examples/gpt2/model.h"

ABSL_FLAG(std::string, model, "", "the folder that holds config.json and model.safetensors");
ABSL_FLAG(std::string, tokens, "", "the token ids to start from, separated by commas or spaces");
ABSL_FLAG(uint32_t, generate, 20, "the number of tokens to add");
ABSL_FLAG(std::string, dtype, "float32", "float32, bfloat16 or float16");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, logits, "", "a .npy file to write the logits of the given tokens to");

namespace st = shardtensor;

namespace {

[[noreturn]] void refuse(const std::string& problem) {
  throw st::Error(st::ErrorCode::kInvalidArgument, "gpt2: " + problem);
}

st::DType chosen_dtype() {
  for (const st::DType dtype : {st::DType::kFloat32, st::DType::kBFloat16, st::DType::kFloat16}) {
    if (st::to_string(dtype) == absl::GetFlag(FLAGS_dtype)) return dtype;
  }
  refuse("--dtype has to be float32, bfloat16 or float16");
}

// Brackets count as separators, so that a list that Python has printed can be pasted.
std::vector<int64_t> given_tokens(const examples::Gpt2Config& config) {
  const std::string text = absl::GetFlag(FLAGS_tokens);
  std::vector<int64_t> tokens;
  for (const auto word : absl::StrSplit(text, absl::ByAnyChar(", \t\r\n[]"), absl::SkipEmpty())) {
    int64_t& id = tokens.emplace_back();
    if (!absl::SimpleAtoi(word, &id) || id < 0 || id >= config.vocabulary)
      refuse(absl::StrFormat("\"%s\" is not a token id from 0 to %d", word, config.vocabulary - 1));
  }
  if (tokens.empty()) refuse("give some token ids with --tokens");
  if (std::ssize(tokens) + absl::GetFlag(FLAGS_generate) > config.positions) {
    refuse(absl::StrFormat("the model takes at most %d tokens, with those of --generate",
                           config.positions));
  }
  return tokens;
}

void generate(st::World& world) {
  const std::string folder = absl::GetFlag(FLAGS_model);
  if (folder.empty()) refuse("give the model's folder with --model");
  examples::Gpt2Config config;
  world.agree([&] { config = examples::read_gpt2_config(folder + "/config.json"); });
  const std::vector<int64_t> prompt = given_tokens(config);
  const st::DeviceMesh mesh(world, {-1},
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
  examples::Gpt2 model =
      examples::load_gpt2(folder + "/model.safetensors", config, mesh, chosen_dtype());

  const st::no_grad guard;
  const auto batch_of = [&](const std::vector<int64_t>& ids) {
    return st::from_function<int64_t>(st::ShardSpec(mesh, {1, std::ssize(ids)}, {st::Replicate()}),
                                      [&](const st::Shape& index) { return ids[index[1]]; });
  };
  std::vector<examples::KeyCache> cache;
  st::ShardTensor features = model.features(batch_of(prompt), cache);
  if (const std::string path = absl::GetFlag(FLAGS_logits); !path.empty()) {
    const st::Tensor logits = st::squeeze(model.logits(features), 0).gather(/*dst=*/0);
    world.agree([&] {
      if (world.rank() == 0)
        st::save_npy(path, logits.to(st::Device::cpu()).astype(st::DType::kFloat32));
    });
  }

  std::vector<int64_t> added;
  while (added.size() < absl::GetFlag(FLAGS_generate)) {
    if (!added.empty()) features = model.features(batch_of({added.back()}), cache);
    added.push_back(st::argmax(model.logits(st::slice(features, 1, -1))).item<int64_t>());
  }
  if (world.rank() == 0) absl::PrintF("%s\n", absl::StrJoin(added, ","));
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: gpt2 --model FOLDER --tokens IDS [OPTIONS]\n"
      "Prints the ids of the tokens that a tensor-parallel GPT-2 continues the given ones with.",
      generate);
}
