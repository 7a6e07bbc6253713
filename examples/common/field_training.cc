#include "examples/common/field_training.h"

#include <absl/strings/str_format.h>

#include "examples/common/errors.h"
#include "examples/common/picture.h"

namespace examples {

namespace st = shardtensor;

st::DeviceMesh data_domain_mesh(const st::World& world, int64_t domain,
                                const std::string& backend) {
  if (domain == 0) domain = 2 - world.size() % 2;
  if (world.size() % domain != 0)
    fail_argument("--domain is %d, and has to divide the job's %d ranks", domain, world.size());
  return st::DeviceMesh(world, {-1, domain},
                        {.names = {"data", "domain"}, .backend = st::parse_backend(backend)});
}

void save_test_fields(const st::ShardTensor& fields, const std::string& output,
                      const std::string& plot) {
  const st::World& world = fields.mesh().world();
  const st::Tensor all = fields.gather(0);
  const st::Tensor strip =
      st::flatten(st::transpose(st::select(fields, 0, 0), 0, 1), 1, 2).gather(0);
  world.agree([&] {
    if (world.rank() != 0) return;
    if (!output.empty()) {
      st::save_npy(output, all.to(st::Device::cpu()));
      absl::PrintF("wrote %s\n", output);
    }
    if (!plot.empty()) {
      save_png(plot, strip.astype(st::DType::kFloat64));
      absl::PrintF("wrote %s\n", plot);
    }
  });
}

}  // namespace examples
