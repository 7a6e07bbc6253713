#include "shardtensor/ops/particle_grid.h"

#include <numeric>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/ops/points/grid_exchange.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// This primitive interpolates a grid, or with `deposits` deposits weights. Its second input is the
// positions. Its derivative along a coordinate is the same transfer with differentiated weights,
// which makes those of every order.
class TransferAtPoints final : public Primitive {
 public:
  TransferAtPoints(std::shared_ptr<const GridExchange> exchange, bool deposits,
                   unsigned derivatives = 0)
      : exchange_(std::move(exchange)), deposits_(deposits), derivatives_(derivatives) {}

  uint64_t hash() const override {
    return hash_of("TransferAtPoints", exchange_->locator(), deposits_, derivatives_);
  }

  Tensors evaluate(Inputs inputs) const override {
    return {deposits_ ? exchange_->deposit(inputs[0], inputs[1], derivatives_)
                      : exchange_->interpolate(inputs[0], inputs[1], derivatives_)};
  }

  bool saves_input(int input, WantedInputs wanted) const override {
    return input == 1 || wanted[1];
  }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& positions = context.inputs[1];
    return context.for_each_wanted([&](int input) {
      if (input == 0)
        return dispatch(TransferAtPoints(exchange_, !deposits_, derivatives_),
                        std::array{context.gradient(), positions});
      const ShardTensor& grid = deposits_ ? context.gradient() : context.inputs[0];
      const ShardTensor& values = deposits_ ? context.inputs[0] : context.gradient();
      std::vector<int> components(values.ndim() - 1);
      std::iota(components.begin(), components.end(), 1);
      std::vector<ShardTensor> slopes;
      for (int dim = 0; dim < positions.shape()[1]; ++dim) {
        const ShardTensor terms = values * slope_along(dim, /*deposits=*/false, grid, positions);
        slopes.push_back(components.empty() ? terms : sum(terms, components));
      }
      return stack(slopes, 1);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor& source = context.inputs[0];
    const ShardTensor& positions = context.inputs[1];
    return sum_over_tangents(context, [&](int input) {
      if (input == 0) return context.dispatch_on(std::array{context.tangents[0], positions})[0];
      ShardTensor total;
      for (int dim = 0; dim < positions.shape()[1]; ++dim) {
        ShardTensor speed = select(context.tangents[1], 1, dim);
        while (speed.ndim() < exchange_->values_spec().shape().size()) speed = unsqueeze(speed, -1);
        const ShardTensor term = deposits_ ? slope_along(dim, true, source * speed, positions)
                                           : slope_along(dim, false, source, positions) * speed;
        total = total.defined() ? total + term : term;
      }
      return total;
    });
  }

 private:
  // The weights are linear along each coordinate, so a second derivative along it is 0.
  ShardTensor slope_along(int dim, bool deposits, const ShardTensor& source,
                          const ShardTensor& positions) const {
    if ((derivatives_ >> dim & 1) != 0)
      return zeros(deposits ? exchange_->locator().grid() : exchange_->values_spec(),
                   source.dtype());
    return dispatch(TransferAtPoints(exchange_, deposits, derivatives_ | 1U << dim),
                    std::array{source, positions});
  }

  std::shared_ptr<const GridExchange> exchange_;
  bool deposits_;
  unsigned derivatives_;
};

// This primitive's input has whole points, which every axis shards.
class OwnerRanks final : public Primitive {
 public:
  explicit OwnerRanks(GridLocator locator) : locator_(std::move(locator)) {}

  uint64_t hash() const override { return hash_of("OwnerRanks", locator_, locator_.grid()); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& positions = inputs[0];
    const MeshState& mesh = positions.mesh().state();
    return {from_part(SpecBuilder(positions.spec()).remove(1).spec(), DType::kInt64, [&] {
      std::vector<int64_t> rows(positions.local().shape()[0]);
      std::iota(rows.begin(), rows.end(), 0);
      std::vector<int64_t> owners = locator_.owners_of(positions, rows).peers;
      const std::vector<int> ranks =
          mesh.topology.section(locator_.axes(), *mesh.coordinate).ranks();
      for (int64_t& owner : owners) owner = ranks[owner];
      return borrow(owners.data(), {owners.size()}).to(mesh.device);
    })};
  }

 private:
  GridLocator locator_;
};

// Kernels compute in float32 or float64, and take the parts of complex numbers in turn.
DType working_dtype_for(DType dtype) { return at_least_single(real_dtype(inexact_dtype(dtype))); }

ShardTensor as_working(const ShardTensor& x) {
  return converted_to(x, working_dtype_for(x.dtype()));
}

// Transfers `source`, and returns the result under `spec`.
ShardTensor transferred(const TransferAtPoints& transfer, const ShardTensor& source,
                        const ShardTensor& positions, const ShardSpec& spec) {
  const ShardTensor points = as_working(positions);
  const auto of_part = [&](const ShardTensor& part) {
    return reshard_if_needed(dispatch(transfer, std::array{as_working(part), points}),
                             without_partial(spec));
  };
  const ShardTensor result = is_complex(source.dtype())
                                 ? complex(of_part(real(source)), of_part(imag(source)))
                                 : of_part(source);
  return reshard_if_needed(converted_to(result, inexact_dtype(source.dtype())), spec);
}

// Returns the spec of a tensor of `shape` that is cut as the rows of `positions` are.
ShardSpec cut_as_rows(const ShardTensor& positions, const Shape& shape) {
  SpecBuilder builder(whole_points_spec(positions));
  builder.shape = shape;
  builder.lengths.resize(shape.size());
  return builder.spec();
}

}  // namespace

ShardTensor interpolate_at(const Operand& grid, const Operand& positions,
                           const GridGeometry& geometry) {
  const std::vector<ShardTensor> operands =
      on_one_mesh("interpolate_at", Operands{grid, positions});
  const OperatorCall call("interpolate_at", operands);
  const ShardTensor& field = operands[0];
  const ShardTensor& points = operands[1];
  const auto exchange =
      std::make_shared<const GridExchange>(GridLocator(resolved_spec(field), points, geometry),
                                           points, working_dtype_for(field.dtype()));
  return transferred(TransferAtPoints(exchange, /*deposits=*/false), field, points,
                     cut_as_rows(points, exchange->values_spec().shape()));
}

ShardTensor deposit(const ShardSpec& grid, const Operand& positions, const Operand& weights,
                    const GridGeometry& geometry) {
  const std::array operands = {on_mesh("deposit", positions, grid.mesh()),
                               on_mesh("deposit", weights, grid.mesh())};
  const OperatorCall call("deposit", operands);
  const ShardTensor& points = operands[0];
  ShardTensor values = operands[1];
  if (weights.number() != nullptr)
    values = converted_to(values, result_type(std::array{&positions, &weights}));
  const auto exchange =
      std::make_shared<const GridExchange>(GridLocator(without_partial(grid), points, geometry),
                                           points, working_dtype_for(values.dtype()));
  const ShardSpec& spec = exchange->values_spec();
  if (values.ndim() == 0)
    values = expand_to(converted_to(values, inexact_dtype(values.dtype())), spec);
  if (values.shape() != spec.shape())
    throw_invalid_argument("for a grid of shape %s, the weights have to be a number or of shape %s",
                           to_string(grid.shape()), to_string(spec.shape()));
  return transferred(TransferAtPoints(exchange, /*deposits=*/true), values, points, grid);
}

ShardTensor owner_ranks(const ShardSpec& grid, const Operand& positions,
                        const GridGeometry& geometry) {
  const ShardTensor points = on_mesh("owner_ranks", positions, grid.mesh());
  const OperatorCall call("owner_ranks", points);
  const OwnerRanks find(GridLocator(without_partial(grid), points, geometry));
  // Along an axis that does not cut space, each point then has one rank to stay on.
  const ShardSpec shared_out(grid.mesh(),
                             whole_points_spec(points).layout().with_placements(
                                 operation(), std::vector(grid.placements().size(), Shard(0))));
  return reshard_if_needed(
      dispatch(find, as_working(reshard_if_needed(points.detach(), shared_out))),
      cut_as_rows(points, {points.shape()[0]}));
}

}  // namespace shardtensor
