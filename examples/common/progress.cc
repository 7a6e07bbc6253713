#include "examples/common/progress.h"

#include <absl/strings/str_format.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace examples {
namespace {

constexpr int64_t kBarWidth = 40;

// Under mpirun a rank writes to a pipe, and the terminal, if any, is that of mpirun, its parent.
bool is_on_terminal() {
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return isatty(STDERR_FILENO) == 1;
  std::array<char, 64> target = {};
  const std::string link = absl::StrFormat("/proc/%d/fd/%d", getppid(), STDERR_FILENO);
  if (readlink(link.c_str(), target.data(), target.size() - 1) < 0) return false;
  const std::string_view device = target.data();
  return device.starts_with("/dev/pts/") || device.starts_with("/dev/tty");
}

}  // namespace

Progress::Progress(const shardtensor::World& world, int64_t total, std::chrono::milliseconds delay)
    : total_(total),
      is_shown_(world.rank() == 0 && total > 0 && is_on_terminal()),
      next_draw_(std::chrono::steady_clock::now() + delay) {}

void Progress::update(int64_t done) {
  if (!is_shown_) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_ && (done < total_ || !has_drawn_)) return;
  has_drawn_ = true;
  next_draw_ = now + std::chrono::milliseconds(100);
  absl::FPrintF(stderr, "\r[%-*s] step %d of %d%s", kBarWidth,
                std::string(done * kBarWidth / total_, '#'), done, total_,
                done < total_ ? "" : "\n");
}

}  // namespace examples
