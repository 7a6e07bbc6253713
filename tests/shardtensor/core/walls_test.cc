#include <algorithm>
#include <array>
#include <cmath>

#include "shardtensor/core/tensor_state.h"
#include "tests/support/reference.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using EdgeKind = Edge::Kind;

int64_t reflected_index(int64_t index, int64_t extent) {
  while (extent > 1 && (index < 0 || index >= extent))
    index = index < 0 ? -index : 2 * (extent - 1) - index;
  return extent > 1 ? index : 0;
}

// A random field with random edges, and a plain model of its padded values. All numbers are small
// multiples of a half, so the arithmetic is exact.
class WallTrial {
 public:
  WallTrial(const World& world, uint64_t seed)
      : random_(seed),
        side_(Arrangement::random_mesh(random_, world.size())),
        mesh_(side_.mesh(world, backend())) {
    for (int dims = random_.between(1, 3); dims > 0; --dims)
      shape_.push_back(random_.between(1, 6));
    cells_ = drawn(shape_);
    inputs = {placed(cells_, shape_)};
    sides_.resize(shape_.size());
    for (int dim = 0; dim < shape_.size(); ++dim) {
      const int widest = random_.chance(20) ? 8 : 2;
      const int before = random_.between(0, widest);
      options_.width.emplace_back(before, random_.between(0, widest));
      for (End& end : sides_[dim]) draw_end(dim, end);
    }
    options_.corners = random_.chance(80);
    set_context("seed " + std::to_string(seed) + ": " + to_string(inputs[0]));
  }

  // Returns the options, with walls that are held to tensors like `inputs`.
  HaloOptions options_for(const std::vector<ShardTensor>& tensors) const {
    const auto edge_of = [&](const End& end) {
      if (end.input == 0) return end.edge;
      const WallOptions wall = {end.edge.centering, end.edge.spacing};
      return end.edge.kind == EdgeKind::kDirichlet ? Dirichlet(tensors[end.input], wall)
                                                   : Neumann(tensors[end.input], wall);
    };
    HaloOptions options = options_;
    for (const auto& [before, after] : sides_)
      options.boundary.emplace_back(edge_of(before), edge_of(after));
    return options;
  }

  ShardTensor padded(const std::vector<ShardTensor>& tensors) const {
    return pad(tensors[0], options_.width, options_for(tensors).boundary);
  }

  Box grown(Box box) const {
    for (int dim = 0; dim < shape_.size(); ++dim) {
      box.offset[dim] -= options_.width[dim].before;
      box.shape[dim] += options_.width[dim].before + options_.width[dim].after;
    }
    return box;
  }

  // Returns the values in a box of global indices. Unless `owned` is null, the corners around it
  // follow the options.
  Values expected(const Box& box, const Box* owned = nullptr) const {
    Values values;
    for_each_index(box, [&](const Index& index) {
      int ghost_dims = 0;
      std::optional<double> constant;
      for (int dim = 0; dim < shape_.size(); ++dim) {
        const int64_t own = owned != nullptr ? index[dim] - owned->offset[dim] : 0;
        if (owned != nullptr && (own < 0 || own >= owned->shape[dim])) ++ghost_dims;
        const Edge& edge = end_at(dim, index[dim]).edge;
        if (!is_inside(dim, index[dim]) && edge.kind == EdgeKind::kConstant)
          constant = edge.value.to<double>("test");
      }
      if (ghost_dims > 1 && !options_.corners) constant = 0;
      values.push_back(constant ? *constant : value_at(index, shape_.size() - 1));
    });
    return values;
  }

  // Gives the field and the walls' tensors other values, in place.
  void move_on(const ShardTensor& field) {
    for (double& cell : cells_) cell = 3 - cell;
    assign(field, 3 - field);
    for (auto& ends : sides_) {
      for (End& end : ends) {
        for (double& value : end.values) value += 2;
        if (end.input != 0) assign(inputs[end.input], inputs[end.input] + 2);
      }
    }
  }

  ShardTensor drawn_like(const ShardTensor& x) { return placed(drawn(x.shape()), x.shape()); }

  // These are the field and then the walls' tensors.
  std::vector<ShardTensor> inputs;

 private:
  struct End {
    Edge edge;
    size_t input = 0;
    // This has one extent for each dimension of the field.
    Shape shape = {};
    Values values = {};
  };

  static bool is_wall(const End& end) { return end.edge.kind >= EdgeKind::kDirichlet; }

  Values drawn(const Shape& shape) {
    Values values(shape.numel());
    for (double& value : values) value = random_.between(-9, 9);
    return values;
  }

  ShardTensor placed(const Values& values, const Shape& shape) {
    side_.place_at_random(random_, shape, false);
    return sharded(values, side_.spec(mesh_), DType::kFloat64);
  }

  void draw_end(int dim, End& end) {
    if (random_.chance(25)) {
      end.edge = random_.pick<Edge>(
          {Periodic(), Reflect(), ReplicateEdge(), Constant(random_.between(-9, -1))});
      return;
    }
    const bool is_node = shape_[dim] > 1 && random_.chance(40);
    const WallOptions wall = {is_node ? Centering::kNode : Centering::kCell, 0.5};
    const int number = random_.chance(30) ? 0 : random_.between(-4, 4);
    end.edge = random_.chance(50) ? Dirichlet(number, wall) : Neumann(number, wall);
    if (random_.chance(50)) return;
    const bool keeps_dim = random_.chance(30);
    const int first = keeps_dim || random_.chance(70) ? 0 : random_.between(0, shape_.size());
    Shape given;
    for (int other = 0; other < shape_.size(); ++other) {
      end.shape.push_back(other == dim || other < first || random_.chance(20) ? 1 : shape_[other]);
      if (other >= first && (other != dim || keeps_dim)) given.push_back(end.shape[other]);
    }
    end.values = drawn(given);
    end.input = inputs.size();
    inputs.push_back(placed(end.values, given));
  }

  bool is_inside(int dim, int64_t index) const { return index >= 0 && index < shape_[dim]; }
  const End& end_at(int dim, int64_t index) const { return sides_[dim][index < 0 ? 0 : 1]; }

  // Returns the cell that an edge which is no wall copies.
  int64_t copied_index(int dim, int64_t index, EdgeKind kind) const {
    const int64_t extent = shape_[dim];
    if (kind == EdgeKind::kPeriodic) return (index % extent + extent) % extent;
    return kind == EdgeKind::kReflect ? reflected_index(index, extent)
                                      : std::clamp<int64_t>(index, 0, extent - 1);
  }

  double wall_value(const End& wall, const Index& index) const {
    if (wall.input == 0) return wall.edge.value.to<double>("test");
    const auto beyond_walls_as = [&](EdgeKind kind) {
      Index own = index;
      for (int dim = 0; dim < shape_.size(); ++dim) {
        const End& end = end_at(dim, index[dim]);
        own[dim] = copied_index(dim, index[dim], is_wall(end) ? kind : end.edge.kind);
        if (wall.shape[dim] == 1) own[dim] = 0;
      }
      return wall.values[position_of(own, wall.shape)];
    };
    return 2 * beyond_walls_as(EdgeKind::kReplicate) - beyond_walls_as(EdgeKind::kReflect);
  }

  // Returns a value of the field once the dimensions up to `dim` have been padded.
  double value_at(const Index& index, int dim, bool was_mirrored = false) const {
    if (dim < 0) return cells_[position_of(index, shape_)];
    if (is_inside(dim, index[dim])) return value_at(index, dim - 1);
    const End& end = end_at(dim, index[dim]);
    const EdgeKind kind = end.edge.kind;
    Index image = index;
    if (!is_wall(end) &&
        (kind != EdgeKind::kReflect || std::ranges::none_of(sides_[dim], is_wall))) {
      image[dim] = copied_index(dim, index[dim], was_mirrored ? EdgeKind::kReplicate : kind);
      return value_at(image, dim - 1);
    }
    const double gap = is_wall(end) && end.edge.centering == Centering::kCell ? 0.5 : 0;
    const double wall = index[dim] < 0 ? -gap : static_cast<double>(shape_[dim] - 1) + gap;
    image[dim] = std::llround(2 * wall) - index[dim];
    const double inside = value_at(image, dim, true);
    if (kind == EdgeKind::kReflect) return inside;
    if (kind == EdgeKind::kDirichlet) return 2 * wall_value(end, index) - inside;
    const auto cells = static_cast<double>(std::abs(image[dim] - index[dim]));
    return inside + cells * end.edge.spacing * wall_value(end, index);
  }

  Random random_;
  Arrangement side_;
  DeviceMesh mesh_;
  Shape shape_;
  Values cells_;
  std::vector<std::array<End, 2>> sides_;
  HaloOptions options_;
};

Values wall_cells(const Tensor& cells) {
  return cells.to(Device::cpu()).astype(DType::kFloat64).to_vector<double>();
}

void for_wall_trials(const World& world, int count, const std::function<void(WallTrial&)>& fn) {
  for (int index = 0; index < count; ++index) {
    WallTrial trial(world, world.size() * 1000 + index);
    fn(trial);
  }
}

TEST_CASE("random walls fill halos as a plain model does, and follow their tensors",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    for_wall_trials(world, 40, [](WallTrial& trial) {
      const ShardTensor u = with_halo(trial.inputs[0], trial.options_for(trial.inputs));
      const Box owned = u.local_box();
      const auto check = [&](const Box& cells) {
        if (!u.mesh().is_member()) return;
        const Box padded = trial.grown(cells);
        const Box own = internal::relative_to(padded, trial.grown(owned).offset);
        EXPECT_EQ(wall_cells(u.local_with_halo().slice(own)), trial.expected(padded, &owned));
      };
      check(owned);
      trial.move_on(u);
      HaloExchange exchange = start_halo_exchange(u);
      // A stencil reads these cells before it waits.
      Box early = u.state("test").halo->plan.independent;
      for (int dim = 0; dim < early.shape.size(); ++dim)
        early.offset[dim] += trial.grown(owned).offset[dim];
      if (!early.empty()) check(early);
      exchange.wait();
      check(owned);
      // One exchange may overtake another.
      exchange = start_halo_exchange(u);
      exchange_halo(u);
      exchange.wait();
      check(owned);
    });
  });
}

TEST_CASE("random walls pad as a plain model does, with and without compile", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    for_wall_trials(world, 20, [](WallTrial& trial) {
      const ShardTensor eager = trial.padded(trial.inputs);
      const ShardTensor fused = compile([&] { return trial.padded(trial.inputs); })();
      if (!eager.mesh().is_member()) return;
      const Values expected = trial.expected(trial.grown(internal::whole(trial.inputs[0].shape())));
      EXPECT_EQ(values_in(eager), expected);
      EXPECT_EQ(values_in(fused), expected);
    });
  });
}

// The loss is quadratic, so central differences of it and of its gradient are exact.
void check_wall_derivatives(WallTrial& trial, const TensorFunction& loss) {
  std::vector<ShardTensor> steps;
  steps.reserve(trial.inputs.size());
  for (const ShardTensor& x : trial.inputs) steps.push_back(trial.drawn_like(x));
  const auto moved = [&](double length) {
    std::vector<ShardTensor> point;
    for (const ShardTensor& x : trial.inputs) {
      const ShardTensor shifted = x + length * steps[point.size()];
      point.push_back(shifted.redistribute(x.spec()).set_requires_grad());
    }
    return point;
  };
  const auto slope_at = [&](const std::vector<ShardTensor>& point) {
    const std::vector<ShardTensor> gradients = grad(loss(point), point, {.create_graph = true});
    ShardTensor slope = dot(gradients[0], steps[0]);
    for (size_t index = 1; index < steps.size(); ++index)
      slope = slope + dot(gradients[index], steps[index]);
    return slope;
  };
  const std::vector<ShardTensor> point = moved(0);
  const ShardTensor ahead = loss(moved(1)).detach();
  const ShardTensor behind = loss(moved(-1)).detach();
  const ShardTensor middle = loss(point).detach();
  const ShardTensor slope = slope_at(point);
  const ShardTensor tangent = jvp(loss, trial.inputs, steps).tangent;
  const std::vector<ShardTensor> second = grad(slope, point);
  ShardTensor curvature = 0 * middle;
  for (size_t index = 0; index < steps.size(); ++index)
    curvature += dot(second[index], steps[index]);
  if (!slope.mesh().is_member()) return;
  EXPECT_EQ(values_in(slope), values_in((ahead - behind) / 2));
  EXPECT_EQ(values_in(tangent), values_in((ahead - behind) / 2));
  EXPECT_EQ(values_in(curvature), values_in(ahead + behind - 2 * middle));
}

TEST_CASE("walls have the derivatives of finite differences, in the field and in their values",
          "[ranks][devices]") {
  on_ranks({1, 4}, [](World& world) {
    using List = std::vector<ShardTensor>;
    for_wall_trials(world, 12, [](WallTrial& trial) {
      const auto padded_loss = [&](const List& x) {
        const ShardTensor padded = trial.padded(x);
        return dot(padded, padded + 1);
      };
      check_wall_derivatives(trial, padded_loss);
      check_wall_derivatives(trial, compile(padded_loss));

      std::vector<Placement> placements = trial.inputs[0].placements();
      std::ranges::replace_if(placements, &Placement::is_shard, Partial());
      const ShardSpec total(trial.inputs[0].mesh(), {}, placements);
      check_wall_derivatives(trial, [&](const List& x) {
        const ShardTensor terms =
            local_map([](const List& parts) { return dot(parts[0], parts[0] + 1); },
                      {with_halo(x[0], trial.options_for(x))}, {.spec = total, .with_halo = true});
        return terms.redistribute(std::vector(placements.size(), Replicate()));
      });
    });
  });
}

}  // namespace
}  // namespace shardtensor::test
