#include "shardtensor/collectives/backend.h"

#include <ostream>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor {

bool has_backend(Backend backend) {
  if (backend == Backend::kGloo) return internal::has_part(internal::OptionalPart::kGloo);
  return backend != Backend::kNccl || internal::has_part(internal::OptionalPart::kCuda);
}

std::string to_string(Backend backend) {
  switch (backend) {
    case Backend::kGloo:
      return "gloo";
    case Backend::kMpi:
      return "mpi";
    case Backend::kNccl:
      return "nccl";
  }
  return "auto";
}

std::ostream& operator<<(std::ostream& out, Backend backend) { return out << to_string(backend); }

Backend parse_backend(std::string_view name) {
  for (const Backend backend : {Backend::kGloo, Backend::kMpi, Backend::kNccl, kAutoBackend}) {
    if (name == to_string(backend)) return backend;
  }
  internal::fail_argument("parse_backend: unknown backend \"%s\"; use gloo, mpi or nccl, or auto",
                          std::string(name));
}

}  // namespace shardtensor
