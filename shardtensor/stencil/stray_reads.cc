#include "shardtensor/stencil/stray_reads.h"

#include <absl/strings/str_join.h>

#include <map>
#include <mutex>
#include <span>

#include "shardtensor/base/gpu/events.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

class GpuReport {
 public:
  explicit GpuReport(Device gpu) : memory_(Tensor::pinned({}, DType::kInt32, gpu)) {
    *word() = 0;
    device_check_ = std::make_shared<const cuda::DeviceCheck>([this, gpu](const char* operation,
                                                                          bool is_done) {
      // Launches that are still running would report the same read again, to a later call.
      const int report = *word();
      if (report == 0 || !is_done) return;
      *word() = 0;
      fail_argument(
          "%s: an earlier stencil on %s read a cell that its input %d does not have, so its output "
          "is unset; give that input enough ghost cells and corners, and pass one offset per "
          "dimension. On a CPU mesh, the error shows the offsets",
          operation, to_string(gpu), report - 1);
    });
    cuda::register_device_check(gpu, device_check_);
  }
  GpuReport(const GpuReport&) = delete;
  GpuReport& operator=(const GpuReport&) = delete;
  ~GpuReport() = default;

  volatile int* word() const { return memory_.elements<int32_t>(); }

 private:
  Tensor memory_;
  std::shared_ptr<const cuda::DeviceCheck> device_check_;
};

}  // namespace

void throw_stray_read(const StrayRead& read, const TensorState& field) {
  const std::span offsets(read.offsets, read.offset_count);
  const std::string call =
      absl::StrFormat("at(%s) on input %d", absl::StrJoin(offsets, ", "), read.input);
  if (read.offset_count != field.local.ndim()) {
    fail_argument("stencil: %s has %d offsets, but the field has %d dimensions; pass one each",
                  call, read.offset_count, field.local.ndim());
  }
  if (field.halo == nullptr) {
    fail_argument("stencil: %s exceeds ghost width 0, as input %d has no ghost cells; %s", call,
                  read.input, kHowToKeepGhosts);
  }
  for (int dim = 0; dim < read.offset_count; ++dim) {
    const int64_t offset = offsets[dim];
    const auto& [before, after] = field.halo->options.width[dim];
    if (offset >= -before && offset <= after) continue;
    fail_argument(
        "stencil: %s exceeds ghost width %d on dimension %d; create the field with a ghost width "
        "of at least %d",
        call, offset < 0 ? before : after, dim,
        offset < 0 ? -static_cast<uint64_t>(offset) : static_cast<uint64_t>(offset));
  }
  fail_argument(
      "stencil: %s reads a corner, which this halo leaves out; create the field with .corners = "
      "true",
      call);
}

volatile int* stray_read_report(Device gpu) {
  // The reports are never destroyed, since kernels may be running when the process ends.
  static auto& reports = *new std::map<int, GpuReport>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return reports.try_emplace(gpu.index, gpu).first->second.word();
}

}  // namespace shardtensor::internal
