#pragma once

#include <shardtensor/shardtensor.h>

#include <string>
#include <vector>

#include "examples/gpt2/config.h"

namespace examples {

/// Holds one block's keys and values of the tokens so far, each [batch, heads, tokens, width].
struct KeyCache {
  shardtensor::ShardTensor keys;
  shardtensor::ShardTensor values;
};

class Gpt2Block;

/// This is GPT-2 without dropout. Its modules have the names that Hugging Face gives them.
class Gpt2 : public shardtensor::nn::Module {
 public:
  Gpt2(const shardtensor::DeviceMesh& mesh, const Gpt2Config& config, shardtensor::DType dtype);

  /// Takes [batch, tokens] ids, which follow those in the `cache`, and returns their features. It
  /// adds them to the cache, which is empty at the start of a sequence.
  shardtensor::ShardTensor features(const shardtensor::ShardTensor& ids,
                                    std::vector<KeyCache>& cache);
  /// Returns the scores of the next token, which are sharded along the vocabulary.
  shardtensor::ShardTensor logits(const shardtensor::ShardTensor& features) const;

 private:
  shardtensor::nn::Embedding& tokens_;
  shardtensor::nn::Embedding& positions_;
  std::vector<Gpt2Block*> blocks_;
  shardtensor::nn::LayerNorm& norm_;
};

/// Builds the model with its parameters spread over the one axis of `mesh`, and reads each rank's
/// shards from a safetensors file. No rank holds the whole model at any time.
Gpt2 load_gpt2(const std::string& path, const Gpt2Config& config,
               const shardtensor::DeviceMesh& mesh, shardtensor::DType dtype);

}  // namespace examples
