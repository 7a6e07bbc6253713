#include "shardtensor/mesh/device_mesh.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <ostream>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/bootstrap/launcher.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/nccl/nccl_group.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kOperation = "DeviceMesh";

// Whether this rank names Gloo, or an interface for it. GLOO_SOCKET_IFNAME may be set for other
// programs, so a build without Gloo ignores it.
bool asks_for_gloo(const MeshOptions& options) {
  return options.backend == Backend::kGloo || !options.network_interface.empty() ||
         (has_backend(Backend::kGloo) && !environment_variable("GLOO_SOCKET_IFNAME").empty());
}

Backend default_backend(const World& world, bool is_gloo_asked_for) {
  if (is_gloo_asked_for) return Backend::kGloo;
  return world.state().is_on_mpi() || !has_backend(Backend::kGloo) ? Backend::kMpi : Backend::kGloo;
}

// Returns the mesh's backend, which the ranks choose together since their environments may differ.
// Once they are known to have the same arguments, they all find the same faults in them.
Backend agree_on_arguments(const World& world, const Shape& shape, const std::vector<int>* ranks,
                           const MeshOptions& options) {
  struct Arguments {
    ShapeRecord shape;
    Backend backend;
    bool asks_for_gloo;
    uint64_t rest;
  };
  Hash rest = Hash().add(options.timeout.count() > 0);
  if (ranks != nullptr) rest.add_all(*ranks);
  for (const std::string& name : options.names) rest.add_all(name);
  std::vector<Arguments> all = gather_values(
      world.state().control(options.timeout), kOperation,
      Arguments{ShapeRecord(shape), options.backend, asks_for_gloo(options), rest.value()});
  const Backend by_default =
      default_backend(world, std::ranges::any_of(all, &Arguments::asks_for_gloo));
  for (Arguments& arguments : all) {
    if (arguments.backend == kAutoBackend) arguments.backend = by_default;
  }
  for (int rank = 1; rank < world.size(); ++rank) {
    const bool look_alike = all[rank].shape == all[0].shape && all[rank].backend == all[0].backend;
    if (look_alike && all[rank].rest == all[0].rest) continue;
    fail(ErrorCode::kMismatch,
         "DeviceMesh: rank 0 asks for a %s mesh on %s and rank %d for a %s mesh on %s%s; construct "
         "every mesh on every rank, with the same arguments",
         grid_text(all[0].shape.shape()), to_string(all[0].backend), rank,
         grid_text(all[rank].shape.shape()), to_string(all[rank].backend),
         look_alike ? " with other ranks or options" : "");
  }
  return all[0].backend;
}

// Checks a mesh's shape, and replaces a -1 with the length that uses all the `available` ranks.
Shape checked_grid(Shape shape, int64_t available) {
  const auto inferred = std::ranges::count(shape, -1);
  if (shape.empty() || inferred > 1 ||
      std::ranges::any_of(shape, [](int64_t length) { return length < 1 && length != -1; })) {
    fail_argument(
        "DeviceMesh: %s is not a mesh shape; give one or more axes of at least 1 rank, "
        "of which one may be -1",
        to_string(shape));
  }
  Shape known = shape;
  std::ranges::replace(known, -1, 1);
  check_shape(kOperation, known);
  if (inferred == 0) return shape;
  if (available == 0 || available % known.numel() != 0) {
    fail_argument(
        "DeviceMesh: no length for the -1 in %s gives %d ranks; the other axes' product, "
        "%d, must divide that",
        to_string(shape), available, known.numel());
  }
  std::ranges::replace(shape, -1, available / known.numel());
  return shape;
}

void check_ranks(std::vector<int> ranks, const Shape& shape, int world_size) {
  const std::string listed = absl::StrJoin(ranks, ", ");
  if (std::ssize(ranks) != shape.numel()) {
    fail_argument(
        "DeviceMesh: a %s mesh has %d places, but got the %d ranks [%s]; list one per "
        "place",
        grid_text(shape), shape.numel(), ranks.size(), listed);
  }
  std::ranges::sort(ranks);
  if (ranks.front() < 0 || ranks.back() >= world_size) {
    fail_argument("DeviceMesh: rank %d in [%s] is not in a job of %d ranks; use ranks from 0 to %d",
                  ranks.front() < 0 ? ranks.front() : ranks.back(), listed, world_size,
                  world_size - 1);
  }
  if (const auto repeated = std::ranges::adjacent_find(ranks); repeated != ranks.end()) {
    fail_argument("DeviceMesh: rank %d is repeated in [%s]; list each rank once", *repeated,
                  listed);
  }
}

void check_options(const MeshOptions& options, const Shape& shape) {
  std::vector<std::string> names = options.names;
  std::ranges::sort(names);
  if (!names.empty() &&
      (std::ssize(names) != shape.size() || std::ranges::adjacent_find(names) != names.end())) {
    fail_argument(
        "DeviceMesh: got the names [%s] for a %s mesh; give each of its %d axes a "
        "different name, or name none",
        absl::StrJoin(options.names, ", "), grid_text(shape), shape.size());
  }
  if (!(options.timeout.count() > 0)) {
    fail_argument("DeviceMesh: the timeout is %g s; make it positive", options.timeout.count());
  }
}

// Opens the members' GPUs and connects them. It is collective over the world, so that ranks outside
// the mesh throw too, but those make no CUDA call.
std::shared_ptr<ProcessGroup> join_gpus(const World& world, const MeshOptions& options,
                                        const std::shared_ptr<NcclContext>& nccl_context,
                                        const std::shared_ptr<CpuGroup>& members) {
  // Starting CUDA on a host with many GPUs can take longer than a program allows for one of its
  // steps.
  const Gather gather = gather_on(
      world.state().control(std::max<Seconds>(options.timeout, kDefaultTimeout)), kOperation);
  agree(gather, [&] {
    if (members != nullptr) nccl_context->open(kOperation);
  });
  agree(gather, [&] {
    if (members != nullptr) nccl_context->communicator(kOperation, *members);
  });
  return members != nullptr ? make_nccl_group(nccl_context, members) : nullptr;
}

std::shared_ptr<MeshState> make_mesh(const World& world, const Shape& asked,
                                     const std::vector<int>* ranks, MeshOptions options) {
  const TracedCall call(world, kOperation, asked);
  options.backend = agree_on_arguments(world, asked, ranks, options);
  const Shape shape = checked_grid(asked, ranks != nullptr ? std::ssize(*ranks) : world.size());
  if (shape.numel() > world.size()) {
    fail_argument(
        "DeviceMesh: a %s mesh needs %d ranks, but the job has %d; start more ranks "
        "(mpirun -n %d) or use a smaller mesh",
        grid_text(shape), shape.numel(), world.size(), shape.numel());
  }
  if (ranks != nullptr) check_ranks(*ranks, shape, world.size());
  check_options(options, shape);

  const MeshTopology topology(shape, ranks != nullptr ? *ranks : std::vector<int>());
  const std::optional<Coordinate> coordinate = topology.coordinate_of(world.rank());
  const auto [world_group, nccl_context] = world.state().connect(
      kOperation, {options.backend, options.network_interface, options.gpu}, options.timeout);
  std::shared_ptr<CpuGroup> cpu_group;
  if (topology.size() == world.size()) {
    cpu_group = world_group;
  } else if (coordinate) {
    cpu_group = world_group->cpu_subgroup(topology.ranks(), 0);
  }
  const std::shared_ptr<ProcessGroup> members =
      nccl_context != nullptr ? join_gpus(world, options, nccl_context, cpu_group) : cpu_group;
  return std::make_shared<MeshState>(MeshState{
      world, options.backend, nccl_context != nullptr ? nccl_context->device() : Device::cpu(),
      topology, topology, options.names, coordinate, nccl_context, world_group, members,
      world_group, options});
}

std::shared_ptr<MeshState> make_sub_mesh(const MeshState& parent, const std::vector<int>& axes) {
  const MeshTopology topology = parent.topology.section(
      axes, parent.coordinate.value_or(Shape::filled(parent.topology.axes(), 0)));
  std::vector<int> all_axes = axes;
  for (int axis = 0; axis < parent.parent_topology.axes(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) all_axes.push_back(axis);
  }
  const MeshTopology parent_topology =
      parent.parent_topology.section(all_axes, parent.parent_topology.coordinate_at(0));
  std::vector<std::string> names;
  names.reserve(axes.size());
  for (const int axis : axes) names.push_back(parent.names[axis]);
  std::shared_ptr<ProcessGroup> members;
  std::shared_ptr<ProcessGroup> metadata_group;
  if (parent.members != nullptr) {
    members = parent.members->subgroup(topology.ranks(),
                                       Hash().add_all(axes).add(topology.hash()).value());
    metadata_group = {members, &members->on_cpu()};
  }
  return std::make_shared<MeshState>(
      MeshState{parent.world, parent.backend, parent.device, topology, parent_topology, names,
                topology.coordinate_of(parent.world.rank()), parent.nccl_context,
                parent.world_group, members, metadata_group, parent.options});
}

}  // namespace
}  // namespace internal

DeviceMesh::DeviceMesh(const World& world, const Shape& shape, const MeshOptions& options)
    : state_(internal::make_mesh(world, shape, nullptr, options)) {}

DeviceMesh DeviceMesh::from_ranks(const World& world, const Shape& shape,
                                  const std::vector<int>& ranks, const MeshOptions& options) {
  return DeviceMesh(internal::make_mesh(world, shape, &ranks, options));
}

DeviceMesh DeviceMesh::operator[](std::string_view name) const { return (*this)[{name}]; }

DeviceMesh DeviceMesh::operator[](std::initializer_list<std::string_view> names) const {
  const std::vector<std::string>& known = state_->names;
  std::vector<int> axes;
  for (const std::string_view name : names) {
    const auto axis = static_cast<int>(std::ranges::find(known, name) - known.begin());
    if (axis == std::ssize(known)) {
      internal::fail_argument("DeviceMesh[]: %s has no axis \"%s\"; %s", to_string(*this),
                              std::string(name),
                              known.empty() ? "name the axes with the option `names`"
                                            : "use " + absl::StrJoin(known, " or "));
    }
    if (std::ranges::count(axes, axis) != 0) {
      internal::fail_argument("DeviceMesh[]: axis \"%s\" is repeated; name each once", known[axis]);
    }
    axes.push_back(axis);
  }
  if (axes.empty()) internal::fail_argument("DeviceMesh[]: got no axes; name at least one");
  const bool is_whole = axes.size() == known.size() && std::ranges::is_sorted(axes);
  if (is_whole && state_->metadata_group.get() == state_->cpu_members()) return *this;
  std::shared_ptr<internal::MeshState>& sub_mesh = state_->sub_meshes[axes];
  if (sub_mesh == nullptr) sub_mesh = internal::make_sub_mesh(*state_, axes);
  return DeviceMesh(sub_mesh);
}

const World& DeviceMesh::world() const { return state_->world; }

Backend DeviceMesh::backend() const { return state_->backend; }

Device DeviceMesh::device() const { return state_->device; }

const Shape& DeviceMesh::shape() const { return state_->topology.shape(); }

int DeviceMesh::size() const { return state_->topology.size(); }

const std::vector<std::string>& DeviceMesh::names() const { return state_->names; }

std::vector<int> DeviceMesh::ranks() const { return state_->topology.ranks(); }

bool DeviceMesh::is_member() const { return state_->coordinate.has_value(); }

Shape DeviceMesh::coordinate() const { return state_->require_member("coordinate"); }

bool operator==(const DeviceMesh& a, const DeviceMesh& b) {
  return a.state_ == b.state_ ||
         (&a.world().state() == &b.world().state() && a.backend() == b.backend() &&
          a.state_->nccl_context == b.state_->nccl_context && a.state_->has_same_ranks(*b.state_));
}

std::string to_string(const DeviceMesh& mesh) {
  std::vector<std::string> parts;
  parts.reserve(mesh.names().size() + 3);
  for (size_t axis = 0; axis < mesh.names().size(); ++axis) {
    parts.push_back(
        absl::StrFormat("%s=%d", mesh.names()[axis], mesh.shape()[static_cast<int>(axis)]));
  }
  if (parts.empty()) parts.push_back(internal::grid_text(mesh.shape()));
  if (mesh.state().topology != internal::MeshTopology(mesh.shape())) {
    parts.push_back("ranks [" + absl::StrJoin(mesh.ranks(), ", ") + "]");
  }
  parts.push_back(to_string(mesh.backend()));
  return "DeviceMesh(" + absl::StrJoin(parts, ", ") + ")";
}

std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh) {
  return out << to_string(mesh);
}

}  // namespace shardtensor
