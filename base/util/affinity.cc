#include "shardtensor/base/util/affinity.h"

#include <absl/cleanup/cleanup.h>

#include <vector>

#include "shardtensor/base/util/openmp.h"

namespace shardtensor::internal {
namespace {

cpu_set_t cores_of_openmp_places() {
  cpu_set_t cores = {};
  auto* place_count = openmp_function<int()>("omp_get_num_places");
  if (place_count == nullptr || openmp_function<int()>("omp_get_proc_bind")() == 0) return cores;
  for (int place = 0; place < place_count(); ++place) {
    std::vector<int> ids(openmp_function<int(int)>("omp_get_place_num_procs")(place));
    openmp_function<void(int, int*)>("omp_get_place_proc_ids")(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

}  // namespace

cpu_set_t cores_of_thread() {
  cpu_set_t cores = {};
  sched_getaffinity(0, sizeof cores, &cores);
  return cores;
}

cpu_set_t cores_of_rank() {
  static const cpu_set_t kPlaces = cores_of_openmp_places();
  cpu_set_t cores = cores_of_thread();
  CPU_OR(&cores, &cores, &kPlaces);
  return cores;
}

void run_on_cores(const cpu_set_t& cores, absl::FunctionRef<void()> fn) {
  const cpu_set_t before = cores_of_thread();
  // The set is empty on a host with more cores than it can hold, and could not be restored.
  if (CPU_EQUAL(&before, &cores) || CPU_COUNT(&before) == 0) return fn();
  sched_setaffinity(0, sizeof cores, &cores);
  const absl::Cleanup restore = [&] { sched_setaffinity(0, sizeof before, &before); };
  fn();
}

void start_unbound_threads(absl::FunctionRef<void()> fn) { run_on_cores(cores_of_rank(), fn); }

}  // namespace shardtensor::internal
