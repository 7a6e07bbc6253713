#pragma once

#include <cstdint>
#include <string>

namespace examples {

/// Holds the sizes of a GPT-2. The defaults are those of the smallest published one.
struct Gpt2Config {
  int64_t vocabulary = 50257;
  /// This is the length of the longest sequence.
  int64_t positions = 1024;
  int64_t width = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  /// This is the width inside each block's two-layer network.
  int64_t inner_width = 3072;
  double eps = 1e-5;
};

/// Reads a config.json of Hugging Face's. Throws if it is not that of a plain GPT-2.
Gpt2Config read_gpt2_config(const std::string& path);

}  // namespace examples
