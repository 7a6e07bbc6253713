#include "examples/gpt2/model.h"

#include <absl/strings/str_format.h>
#include <shardtensor/io.h>

namespace st = shardtensor;
namespace nn = shardtensor::nn;

namespace examples {
namespace {

class SelfAttention : public nn::Module {
 public:
  SelfAttention(const st::DeviceMesh& mesh, const Gpt2Config& config, st::DType dtype)
      : heads_(config.heads),
        inputs_(register_module("c_attn",
                                nn::FusedLinear(mesh, config.width, std::vector(3, config.width),
                                                {.dtype = dtype, .is_transposed = true}))),
        output_(register_module(
            "c_proj", nn::TransposedLinear(mesh, config.width, config.width, {.dtype = dtype}))) {}

  st::ShardTensor attend(const st::ShardTensor& x, KeyCache& cache) {
    std::vector<st::ShardTensor> parts = inputs_(x);
    for (st::ShardTensor& part : parts)
      part = st::transpose(st::reshape(part, {x.shape()[0], x.shape()[1], heads_, -1}), 1, 2);
    const int64_t earlier = cache.keys.defined() ? cache.keys.shape()[2] : 0;
    cache.keys = earlier == 0 ? parts[1] : st::concatenate({cache.keys, parts[1]}, 2);
    cache.values = earlier == 0 ? parts[2] : st::concatenate({cache.values, parts[2]}, 2);
    const st::ShardTensor mixed = st::scaled_dot_product_attention(
        parts[0], cache.keys, cache.values, {.is_causal = true, .causal_offset = earlier});
    return output_(st::reshape(st::transpose(mixed, 1, 2), x.shape()));
  }

 private:
  int64_t heads_;
  nn::FusedLinear& inputs_;
  nn::TransposedLinear& output_;
};

class FeedForward : public nn::Module {
 public:
  FeedForward(const st::DeviceMesh& mesh, const Gpt2Config& config, st::DType dtype)
      : first_(register_module("c_fc", nn::TransposedLinear(mesh, config.width, config.inner_width,
                                                            {.dtype = dtype}))),
        second_(register_module("c_proj", nn::TransposedLinear(mesh, config.inner_width,
                                                               config.width, {.dtype = dtype}))) {}

 protected:
  st::ShardTensor forward(const st::ShardTensor& x) override {
    return second_(st::gelu_tanh(first_(x)));
  }

 private:
  nn::TransposedLinear& first_;
  nn::TransposedLinear& second_;
};

nn::LayerNorm norm_layer(const st::DeviceMesh& mesh, const Gpt2Config& config, st::DType dtype) {
  return {mesh, {config.width}, {.eps = config.eps, .dtype = dtype}};
}

}  // namespace

class Gpt2Block : public nn::Module {
 public:
  Gpt2Block(const st::DeviceMesh& mesh, const Gpt2Config& config, st::DType dtype)
      : first_norm_(register_module("ln_1", norm_layer(mesh, config, dtype))),
        attention_(register_module("attn", SelfAttention(mesh, config, dtype))),
        second_norm_(register_module("ln_2", norm_layer(mesh, config, dtype))),
        network_(register_module("mlp", FeedForward(mesh, config, dtype))) {}

  st::ShardTensor transform(const st::ShardTensor& x, KeyCache& cache) {
    const st::ShardTensor attended = x + attention_.attend(first_norm_(x), cache);
    return attended + network_(second_norm_(attended));
  }

 private:
  nn::LayerNorm& first_norm_;
  SelfAttention& attention_;
  nn::LayerNorm& second_norm_;
  FeedForward& network_;
};

Gpt2::Gpt2(const st::DeviceMesh& mesh, const Gpt2Config& config, st::DType dtype)
    : tokens_(register_module(
          "wte", nn::Embedding(mesh, config.vocabulary, config.width, {.dtype = dtype}))),
      positions_(register_module(
          "wpe", nn::Embedding(mesh, config.positions, config.width, {.dtype = dtype}))),
      norm_(register_module("ln_f", norm_layer(mesh, config, dtype))) {
  nn::Sequential& list = register_module("h", nn::Sequential());
  for (int64_t layer = 0; layer < config.layers; ++layer)
    blocks_.push_back(&list.append(Gpt2Block(mesh, config, dtype)));
}

st::ShardTensor Gpt2::features(const st::ShardTensor& ids, std::vector<KeyCache>& cache) {
  const int64_t earlier = cache.empty() ? 0 : cache[0].keys.shape()[2];
  cache.resize(blocks_.size());
  st::ShardTensor x =
      tokens_(ids) + st::slice(positions_.weight(), 0, earlier, earlier + ids.shape()[1]);
  for (size_t layer = 0; layer < blocks_.size(); ++layer)
    x = blocks_[layer]->transform(x, cache[layer]);
  return norm_(x);
}

st::ShardTensor Gpt2::logits(const st::ShardTensor& features) const {
  return st::linear(features, tokens_.weight());
}

Gpt2 load_gpt2(const std::string& path, const Gpt2Config& config, const st::DeviceMesh& mesh,
               st::DType dtype) {
  const nn::sharded_construction guard;
  Gpt2 model(mesh, config, dtype);
  // These rules are all that the model says about ranks. Each block then takes two all-reduces.
  nn::shard_module(model, {nn::column_parallel("h.*.attn.c_attn", {.blocks = config.heads}),
                           nn::row_parallel("h.*.attn.c_proj", {.blocks = config.heads}),
                           nn::column_parallel("h.*.mlp.c_fc"), nn::row_parallel("h.*.mlp.c_proj"),
                           nn::shard_along("wte", 0)});

  // Some files put "transformer." before every name. Older ones also hold each block's causal mask
  // and a copy of the embedding, which the model does not need.
  st::UnmatchedNames left_out;
  for (const std::string prefix : {"transformer.", ""}) {
    nn::StateDict state;
    for (const auto& [name, tensor] : model.state_dict()) state[prefix + name] = tensor;
    left_out = st::load_safetensors(path, state, {.strict = false, .convert_dtypes = true});
    if (left_out.missing.size() < state.size()) break;
  }
  std::erase_if(left_out.unexpected, [](const std::string& name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name == "lm_head.weight";
  });
  const bool lacks_some = !left_out.missing.empty();
  if (lacks_some || !left_out.unexpected.empty()) {
    throw st::Error(st::ErrorCode::kInvalidArgument,
                    absl::StrFormat("gpt2: %s does not fit config.json, since it %s the tensor %s",
                                    path, lacks_some ? "lacks" : "also has",
                                    lacks_some ? left_out.missing[0] : left_out.unexpected[0]));
  }
  return model;
}

}  // namespace examples
