#include "shardtensor/base/optional_parts.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/io/checkpoint/background_save.h"
#include "shardtensor/io/chunk_gathering.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {

using namespace internal;

namespace {

constexpr size_t kMaxKeyLength = 255;

// Creates a checkpoint's arrays in the staging folder, and passes the chunks that this rank has to
// write to `take`. Collective.
std::unique_ptr<CheckpointWrite> begin_write(
    const char* operation, const World& world, const std::string& path,
    const std::map<std::string, ShardTensor>& tensors, const std::map<std::string, Scalar>& scalars,
    absl::FunctionRef<void(CheckpointWrite&, const std::string&, std::vector<Chunk>)> take) {
  require_part(operation, OptionalPart::kZarr);
  BackgroundSave::publish_earlier(world, path);
  auto write = std::make_unique<CheckpointWrite>(operation, world, path);
  std::string contents = path;
  const auto list = [&](const std::string& name, const Shape& shape, DType dtype, const Cuts& cuts,
                        const std::string& layout) {
    const ArrayWriter writer(Format::kZarr, joined_key(kStagedKey, array_key(name)),
                             {.name = "", .is_array = true, .shape = shape, .dtype = dtype},
                             {.zstd_level = 0});
    write->writers.emplace(name, writer);
    write->manifest[name] = {shape, dtype, cuts.lengths(), checksum_of(writer.metadata())};
    contents += "\n" + name + ": " + layout;
  };
  for (const auto& [name, tensor] : tensors)
    list(name, tensor.shape(), tensor.dtype(), tensor.spec().cuts(), to_string(tensor));
  for (const auto& [name, value] : scalars)
    list(name, {}, value.dtype(), {}, to_string(value.dtype()));
  write->ranks.require_same(contents);
  write->ranks.require_same_lineages(tensors);
  write->output = std::make_unique<CollectiveOutput>(
      write->ranks, path, check_checkpoint_replaceable, [&](const Folder& folder) {
        for (const auto& [name, writer] : write->writers) writer.create(folder);
      });
  for (const auto& entry : tensors) {
    gather_chunks(operation, without_partial(entry.second), write->writers.at(entry.first).grid(),
                  [&](std::vector<Chunk> chunks) { take(*write, entry.first, std::move(chunks)); });
  }
  for (const auto& [name, value] : scalars) {
    const Tensor element = Tensor::empty({}, value.dtype());
    element.fill(value);
    if (write->ranks.is_first()) take(*write, name, {{{}, element}});
  }
  return write;
}

}  // namespace

void CheckpointWriter::check_new(const std::string& name) const {
  if (name.empty() || array_key(name).size() > kMaxKeyLength || tensors_.contains(name) ||
      scalars_.contains(name) ||
      std::ranges::any_of(state_prefixes_,
                          [&](const std::string& prefix) { return name.starts_with(prefix); }))
    fail_argument("CheckpointWriter::add: the name %s is empty, too long or taken; choose another",
                  in_quotes(name));
}

CheckpointWriter& CheckpointWriter::add(const std::string& name, const ShardTensor& tensor) {
  check_new(name);
  if (!tensor.defined())
    fail_argument("CheckpointWriter::add: %s is undefined; pass a tensor", in_quotes(name));
  if (const MeshState& mesh = tensor.mesh().state();
      mesh.parent_topology.size() != mesh.topology.size()) {
    fail_argument(
        "CheckpointWriter::add: %s is on a sub-mesh, and others beside that may hold other values; "
        "redistribute it to the whole mesh",
        in_quotes(name));
  }
  tensors_[name] = tensor;
  return *this;
}

CheckpointWriter& CheckpointWriter::add(const std::string& name, const Scalar& value) {
  check_new(name);
  scalars_[name] = value;
  return *this;
}

CheckpointWriter& CheckpointWriter::add(const std::string& name, const nn::StateDict& state) {
  const std::string prefix = name + ".";
  const auto has_prefix = [&](const auto& entry) { return entry.first.starts_with(prefix); };
  if (std::ranges::any_of(tensors_, has_prefix) || std::ranges::any_of(scalars_, has_prefix))
    fail_argument("CheckpointWriter::add: names that start with %s are taken; choose another",
                  in_quotes(prefix));
  for (const auto& [part, tensor] : state) add(prefix + part, tensor);
  state_prefixes_.push_back(prefix);
  return *this;
}

CheckpointWriter& CheckpointWriter::add(const std::string& name, const Generator& generator) {
  return add(name + ".seed", generator.state().seed).add(name + ".calls", generator.state().calls);
}

void CheckpointWriter::save(const std::string& path) const {
  const TracedCall call(world_, "save");
  begin_write("save", world_, path, tensors_, scalars_,
              [](CheckpointWrite& write, const std::string& name,
                 const std::vector<Chunk>& chunks) { write.write(name, chunks); })
      ->publish();
}

PendingSave CheckpointWriter::start_save(const std::string& path) const {
  const TracedCall call(world_, "start_save");
  BackgroundSave::Snapshot snapshot;
  std::unique_ptr<CheckpointWrite> write =
      begin_write("start_save", world_, path, tensors_, scalars_,
                  [&](CheckpointWrite&, const std::string& name, std::vector<Chunk> chunks) {
                    snapshot.emplace_back(name, std::move(chunks));
                  });
  PendingSave pending;
  pending.save_ = std::make_unique<BackgroundSave>(std::move(write), std::move(snapshot));
  return pending;
}

}  // namespace shardtensor
