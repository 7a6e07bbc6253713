// These cases run whole models, and large pieces of them, on all ranks.

#include "examples/gpt2/model.h"
#include "tools/bench/models/measuring.h"

namespace shardtensor::tools {
namespace {

// The script starts this program in the folder that holds the model's.
examples::Gpt2 distilgpt2(const DeviceMesh& mesh, DType dtype) {
  return examples::load_gpt2("distilgpt2/model.safetensors",
                             examples::read_gpt2_config("distilgpt2/config.json"), mesh, dtype);
}

Times time_token(const DeviceMesh& mesh, int rounds, DType dtype) {
  examples::Gpt2 model = distilgpt2(mesh, dtype);
  const no_grad guard;
  std::vector<examples::KeyCache> earlier;
  model.features(scrambled_indices(mesh, {1, 64}, 50257), earlier);
  const ShardTensor id = scrambled_indices(mesh, {1, 1}, 50257);
  return measure(mesh, rounds, [&] {
    std::vector<examples::KeyCache> cache = earlier;
    const ShardTensor logits = model.logits(model.features(id, cache));
    argmax(logits).item<int64_t>();
    return logits;
  });
}

ShardTensor gpt2_loss(examples::Gpt2& model, const ShardTensor& ids) {
  std::vector<examples::KeyCache> cache;
  const ShardTensor features = model.features(unsqueeze(slice(ids, 0, 0, -1), 0), cache);
  return nn::cross_entropy(squeeze(model.logits(features), 0), slice(ids, 0, 1));
}

Times time_gpt2_gradients(const DeviceMesh& mesh, int rounds, bool repeats_forward) {
  examples::Gpt2 model = distilgpt2(mesh, DType::kFloat32);
  const ShardTensor ids = scrambled_indices(mesh, {257}, 50257);
  const ShardTensor loss = repeats_forward ? ShardTensor() : gpt2_loss(model, ids);
  return measure(mesh, rounds, [&] {
    model.zero_grad();
    (repeats_forward ? gpt2_loss(model, ids) : loss).backward({.retain_graph = !repeats_forward});
    return model.parameters()[0].tensor.grad();
  });
}

Times time_fno_layer(const DeviceMesh& mesh, int rounds) {
  const Shape field = {1, 32, 512, 512};
  const Shape modes = {32, 32, 32, 16};
  const ShardTensor x = scrambled(mesh, field, 1, DType::kFloat32, Shard(2)).set_requires_grad();
  const ShardTensor gradient = scrambled(mesh, field, 2, DType::kFloat32, Shard(2));
  const ShardTensor spectral = complex(scrambled(mesh, modes, 3, DType::kFloat32, Shard(2)),
                                       scrambled(mesh, modes, 4, DType::kFloat32, Shard(2)))
                                   .set_requires_grad();
  const ShardTensor pointwise = (scrambled(mesh, {32, 32, 1, 1}, 5) / 8).set_requires_grad();
  return measure(mesh, rounds, [&] {
    for (const ShardTensor& leaf : {x, spectral, pointwise}) leaf.clear_grad();
    const ShardTensor mixed = einsum("bixy,ioxy->boxy", {rfftn(x, {.modes = {16, 16}}), spectral});
    gelu(irfftn(mixed, {.n = {512, 512}, .modes = {16, 16}}) + conv(x, pointwise))
        .backward(gradient);
    return x.grad();
  });
}

Times time_cached_attention(const DeviceMesh& mesh, int rounds) {
  const ShardTensor query = scrambled(mesh, {1, 12, 1, 64}, 1);
  const ShardTensor keys = scrambled(mesh, {1, 12, 8192, 64}, 2, DType::kFloat32, Shard(2));
  const ShardTensor values = scrambled(mesh, keys.shape(), 3, DType::kFloat32, Shard(2));
  return measure(mesh, rounds, [&] { return scaled_dot_product_attention(query, keys, values); });
}

Times time_sort(const DeviceMesh& mesh, int rounds) {
  const ShardTensor x = scrambled(mesh, {16000000}, 1, DType::kFloat32, Shard(0));
  // The checksum of the lowest quarter depends on the order.
  return measure(mesh, rounds, [&] { return slice(sort(x), 0, 0, 4000000); });
}

Times measure_sharded_training(const DeviceMesh& mesh, int rounds) {
  constexpr int64_t kWidth = 1024;
  reset_peak_memory();
  nn::Sequential net;
  {
    const nn::sharded_construction guard;
    for (int layer = 0; layer < 16; ++layer) net.append(nn::Linear(mesh, kWidth, kWidth));
  }
  nn::DataParallel model(net, mesh, {.shard_parameters = mesh.world().size() > 1});
  nn::Adam optimizer(model.parameters());
  const ShardTensor x = scrambled(mesh, {64, kWidth}, 1, DType::kFloat32, Shard(0));
  Times times = measure(mesh, rounds, [&] {
    optimizer.zero_grad();
    ShardTensor loss = nn::mse_loss(model(x), x);
    loss.backward();
    optimizer.step();
    return loss;
  });
  times[kPeakBytes] = static_cast<double>(memory_stats().peak_bytes_in_use);
  return times;
}

const RegisteredCases kModelCases(
    {{"all ranks: distilgpt2, one token in float32",
      [](const DeviceMesh& mesh, int rounds) { return time_token(mesh, rounds, DType::kFloat32); }},
     {"all ranks: distilgpt2, one token in bfloat16",
      [](const DeviceMesh& mesh, int rounds) {
        return time_token(mesh, rounds, DType::kBFloat16);
      }},
     {"all ranks: distilgpt2, 256 tokens and gradients",
      [](const DeviceMesh& mesh, int rounds) {
        return time_gpt2_gradients(mesh, rounds, /*repeats_forward=*/true);
      }},
     {"all ranks: distilgpt2, backward on 256 tokens",
      [](const DeviceMesh& mesh, int rounds) {
        return time_gpt2_gradients(mesh, rounds, /*repeats_forward=*/false);
      }},
     {"all ranks: FNO layer and gradients, 1x32x512x512", time_fno_layer},
     {"all ranks: attention of one query on 8,192 keys", time_cached_attention},
     {"all ranks: sort, 16 million float32", time_sort},
     {"memory: training 16 layers", measure_sharded_training}});

}  // namespace
}  // namespace shardtensor::tools
