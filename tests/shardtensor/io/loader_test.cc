#include <atomic>
#include <future>

#include "tests/shardtensor/io/samples.h"
#include "tests/support/gpus.h"

namespace shardtensor::test {
namespace {

data::Sample numbered(int64_t index) { return {{{"x", from_vector({index, -index}, {2})}}}; }

// Returns the values of an epoch's samples, each followed by a random number from its own
// generator.
Values epoch_of(const DeviceMesh& mesh, const DeviceMesh& replicas, int64_t epoch,
                int64_t first_batch = 0) {
  MeshOptions options = on_backend();
  options.names = {"data", "own"};
  const DeviceMesh own = DeviceMesh(mesh.world(), {-1, 1}, options)["own"];
  const auto noisy = [&](data::Sample sample, const Generator& generator) {
    sample.fields["noise"] = uniform(whole(own, {}), {.generator = generator}).local();
    return sample;
  };
  data::Loader loader(data::function_reader(11, numbered), {.batch_size = 5,
                                                            .shuffle = true,
                                                            .seed = 3,
                                                            .replicas = replicas,
                                                            .device = mesh.device(),
                                                            .transform = noisy});
  loader.set_epoch(epoch, first_batch);
  Values all;
  while (const std::optional<data::Batch> batch = loader.next()) {
    const Values numbers = everywhere(data::stack_field(*batch, "x", replicas));
    const Values noise = everywhere(data::stack_field(*batch, "noise", replicas));
    for (size_t index = 0; index < noise.size(); ++index)
      all.push_back(numbers[2 * index] + noise[index]);
  }
  return all;
}

TEST_CASE("replicas share each batch of an epoch as one rank would have it", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Values epoch = epoch_of(mesh, mesh, 2);
    EXPECT_EQ(epoch, epoch_of(mesh, mesh_of_rank(world, 0), 2));
    EXPECT_EQ(epoch_of(mesh, mesh, 2, 1), Values(epoch.begin() + 5, epoch.end()));
    EXPECT(epoch != epoch_of(mesh, mesh, 3) && !std::ranges::is_sorted(epoch));
    for (double& value : epoch) value = std::floor(value);
    std::ranges::sort(epoch);
    EXPECT_EQ(epoch, values_at(arange({11})));
  });
}

TEST_CASE("a loader runs one epoch after another with no set_epoch", "[ranks]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const data::LoaderOptions options = {.batch_size = 5, .shuffle = true, .replicas = mesh};
    const auto run_epoch = [&](data::Loader& loader) {
      Values all;
      while (const std::optional<data::Batch> batch = loader.next()) {
        const Values numbers = everywhere(data::stack_field(*batch, "x", mesh));
        for (size_t index = 0; index < numbers.size(); index += 2) all.push_back(numbers[index]);
      }
      return all;
    };
    data::Loader untold(data::function_reader(11, numbered), options);
    data::Loader told(data::function_reader(11, numbered), options);
    for (int epoch = 0; epoch < 3; ++epoch) {
      told.set_epoch(epoch);
      Values order = run_epoch(untold);
      EXPECT_EQ(order, run_epoch(told));
      std::ranges::sort(order);
      EXPECT_EQ(order, values_at(arange({11})));
      if (epoch == 1) untold.close();
    }
  });
}

TEST_CASE("a loader that would drop every sample is an error") {
  EXPECT_ERROR(
      data::Loader(data::function_reader(3, numbered), {.batch_size = 4, .drop_last = true}),
      "all 3 samples", "batch_size");
}

TEST_CASE("a loader over data and domain axes reports one rank's failure on all, and goes on",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    MeshOptions options = on_backend();
    options.names = {"data", "domain"};
    const DeviceMesh mesh(world, {2, 2}, options);
    const auto read = [](int64_t index) {
      return index == 1 ? throw std::runtime_error("no disk") : numbered(index);
    };
    const data::Reader reader =
        data::function_reader(5, read, {.mesh = mesh["domain"], .placements = {{"x", {Shard(0)}}}});
    data::Loader loader(reader, {.batch_size = 2, .drop_last = true, .replicas = mesh["data"]});
    EXPECT_ERROR(loader.next(), "sample 1", "no disk");
    const data::Batch batch = loader.next().value_or(data::Batch());
    const double own = world.rank() < 2 ? 2 : 3;
    EXPECT_EQ(values_at(batch.at(0)["x"]), {own, -own});
    EXPECT(batch[0]["x"].tensor().local().numel() == 1 && !loader.next());
  });
}

TEST_CASE("a loader reads so far ahead and no further, and closes twice") {
  std::atomic<int> reads = 0;
  std::promise<void> is_ahead;
  const auto counted = [&](int64_t index) {
    if (++reads == 9) is_ahead.set_value();
    return numbered(index);
  };
  data::Loader loader(data::function_reader(100, counted), {.batch_size = 3});
  CHECK(loader.next().value_or(data::Batch()).size() == 3);
  EXPECT_ERROR(loader.set_epoch(1, 99), "no batch 99");
  CHECK(is_ahead.get_future().wait_for(std::chrono::minutes(1)) == std::future_status::ready);
  loader.close();
  loader.close();
  CHECK((reads == 9 && !loader.next()));
}

TEST_CASE("a batch is pinned, prepared on side streams, and safe to free on the current one",
          "[gpu]") {
  if (!has_fakes()) return;
  const Device gpu = Device::cuda(0);
  CHECK(data::function_reader(1, numbered, {.pin_for = gpu})[0]["x"].plain().is_pinned());
  const auto use = [&] {
    const auto nest = [&](const data::Sample& sample, const Generator&) {
      EXPECT(current_stream(gpu).handle != nullptr);
      return data::Sample{
          {{"list", nn::List{sample["x"].plain().astype(DType::kFloat32), "text"}}}};
    };
    data::Loader loader(data::function_reader(6, numbered), {.device = gpu, .transform = nest});
    std::vector<Tensor> copies;
    while (const std::optional<data::Batch> batch = loader.next())
      copies.push_back((*batch)[0]["list"][0].plain().clone());
    for (int index = 0; index < 6; ++index)
      EXPECT_EQ(values_at(copies.at(index)), {1.0 * index, -1.0 * index});
  };
  EXPECT_EQ(fakes()->violations_in(use), {});
}

}  // namespace
}  // namespace shardtensor::test
