#include "tests/support/training.h"

#include <cmath>

namespace shardtensor::test {

ShardSpec whole(const DeviceMesh& mesh, const Shape& shape) {
  return ShardSpec(mesh, shape, std::vector<Placement>(mesh.shape().size()));
}

DeviceMesh mesh_of_rank(const World& world, int rank) {
  return DeviceMesh::from_ranks(world, {1}, {rank}, on_backend());
}

Tensor wavy(const Shape& shape, int seed) {
  Values values(shape.numel());
  for (int i = 0; i < std::ssize(values); ++i) values[i] = std::sin(seed + 0.7 * i * (i + seed));
  return from_vector(values, shape);
}

ShardTensor replicated(const Tensor& tensor, const DeviceMesh& mesh) {
  return from_local(tensor.to(mesh.is_member() ? mesh.device() : Device::cpu()),
                    whole(mesh, tensor.shape()));
}

Values everywhere(const ShardTensor& x) {
  const no_grad guard;
  const ShardTensor all =
      x.redistribute(whole(DeviceMesh(x.mesh().world(), {-1}, on_backend()), x.shape()));
  return values_in(internal::is_complex(x.dtype()) ? stack({real(all), imag(all)}) : all);
}

Values snapshot(const nn::Module& module) {
  Values all;
  for (const auto& [name, tensor] : module.state_dict())
    std::ranges::copy(everywhere(tensor), std::back_inserter(all));
  for (const auto& [name, tensor] : module.parameters()) {
    if (tensor.grad().defined())
      std::ranges::copy(everywhere(tensor.grad()), std::back_inserter(all));
  }
  return all;
}

void record_near(const Values& got, const Values& expected, double tolerance, const char* file,
                 int line) {
  const auto [ours, theirs] = std::ranges::mismatch(got, expected, [&](double a, double b) {
    return std::abs(a - b) <= tolerance * std::max(std::abs(b), 1.0);
  });
  std::ostringstream out;
  out.precision(15);
  out << got.size() << " values, for " << expected.size() << " expected";
  if (ours != got.end() && theirs != expected.end())
    out << "; number " << ours - got.begin() << " is " << *ours << ", not " << *theirs;
  record(ours == got.end() && theirs == expected.end(), file, line, out.str());
}

}  // namespace shardtensor::test
