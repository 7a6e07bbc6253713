#include "examples/gpt2/config.h"

#include <absl/strings/str_format.h>
#include <shardtensor/shardtensor.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace examples {
namespace {

using Json = nlohmann::json;

int64_t size_in(const Json& settings, const char* key, int64_t otherwise) {
  const Json size = settings.value(key, Json());
  if (size.is_null()) return otherwise;
  if (!size.is_number_integer() || size < 1 || size > (1 << 24))
    throw std::runtime_error(absl::StrFormat("%s is %s; give 1 to 2^24", key, size.dump()));
  return size;
}

Gpt2Config config_from(const Json& settings) {
  // Other values of these settings describe a model that this example does not compute.
  const Json required = {{"model_type", "gpt2"},         {"activation_function", "gelu_new"},
                         {"scale_attn_weights", true},   {"scale_attn_by_inverse_layer_idx", false},
                         {"add_cross_attention", false}, {"tie_word_embeddings", true}};
  for (const auto& [key, value] : required.items()) {
    if (settings.value(key, value) != value) {
      throw std::runtime_error(absl::StrFormat("%s is %s, and only %s is supported", key,
                                               settings[key].dump(), value.dump()));
    }
  }
  Gpt2Config config;
  config.vocabulary = size_in(settings, "vocab_size", config.vocabulary);
  config.positions = size_in(settings, "n_positions", config.positions);
  config.width = size_in(settings, "n_embd", config.width);
  config.layers = size_in(settings, "n_layer", config.layers);
  config.heads = size_in(settings, "n_head", config.heads);
  config.inner_width = size_in(settings, "n_inner", 4 * config.width);
  config.eps = settings.value("layer_norm_epsilon", config.eps);
  if (config.width % config.heads != 0) throw std::runtime_error("n_head does not divide n_embd");
  return config;
}

}  // namespace

Gpt2Config read_gpt2_config(const std::string& path) {
  try {
    std::ifstream file(path);
    if (!file) throw std::runtime_error("it cannot be opened");
    return config_from(Json::parse(file));
  } catch (const std::exception& error) {
    throw shardtensor::Error(shardtensor::ErrorCode::kInvalidArgument,
                             absl::StrFormat("gpt2: %s: %s", path, error.what()));
  }
}

}  // namespace examples
