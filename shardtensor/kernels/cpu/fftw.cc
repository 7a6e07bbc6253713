// This is the only file that uses FFTW, which takes the lines that lane_fft.h does not. They are
// transformed a block at a time, in buffers that stay in cache, so a plan depends on the line's
// length alone.

#include <dlfcn.h>
#include <gnu/libc-version.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/line_fft.h"
#include "shardtensor/kernels/cpu/lines.h"
#include "shardtensor/kernels/cpu/prime_split.h"
#include "shardtensor/kernels/cpu/threads.h"

#if SHARDTENSOR_WITH_FFTW

#include <fftw3.h>

namespace shardtensor::internal::cpu {
namespace {

constexpr size_t kMostPlans = 64;
constexpr int64_t kBlockElements = 4096;
constexpr int64_t kMostLines = 16;
// This gap keeps lines whose length is a power of two out of each other's cache sets.
constexpr int64_t kGap = 4;
// The pool leaves more than this free under any limit.
constexpr int64_t kSmallNeed = 256 << 10;

// This covers both precisions of FFTW, and the C and maths libraries that come with them.
constexpr int64_t kCopyBytes = 16 << 20;

// FFTW has one planner for the process. A host's `fftw_plan_with_nthreads` and wisdom would change
// our plans, its `fftw_cleanup` would free parts of them, and MKL has functions of the same names.
// So we load FFTW again, in a namespace of the dynamic linker that the host cannot reach.
//
// Returns that copy of the library with the given name, or null. `linked` is one of its functions,
// which tells where the file is unless it is another library's.
void* load_private_copy(const std::string& name, void (*linked)()) {
  require_addresses(kCopyBytes, "FFTW");
  static std::mutex mutex;
  // Each namespace has a C library of its own, so the two precisions share one.
  static Lmid_t space = LM_ID_NEWLM;
  const std::lock_guard lock(mutex);
  Dl_info info = {};
  const bool is_located = dladdr(reinterpret_cast<void*>(linked), &info) != 0 &&
                          std::strstr(info.dli_fname, name.c_str()) != nullptr;
  void* copy = dlmopen(space, is_located ? info.dli_fname : (name + ".so.3").c_str(), RTLD_NOW);
  if (copy != nullptr) dlinfo(copy, RTLD_DI_LMID, &space);
  return copy;
}

template <typename Real>
struct Fftw;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHARDTENSOR_FFTW_FUNCTION(prefix, name)                                               \
  decltype(&prefix##name) name =                                                              \
      copy != nullptr ? reinterpret_cast<decltype(&prefix##name)>(dlsym(copy, #prefix #name)) \
                      : nullptr
#define SHARDTENSOR_DEFINE_FFTW(Real, prefix, library)        \
  template <>                                                 \
  struct Fftw<Real> {                                         \
    using Number = prefix##complex;                           \
    using Handle = prefix##plan;                              \
    void* copy = load_private_copy(library, prefix##cleanup); \
    SHARDTENSOR_FFTW_FUNCTION(prefix, plan_guru64_dft);       \
    SHARDTENSOR_FFTW_FUNCTION(prefix, plan_guru64_dft_r2c);   \
    SHARDTENSOR_FFTW_FUNCTION(prefix, plan_guru64_dft_c2r);   \
    SHARDTENSOR_FFTW_FUNCTION(prefix, plan_guru64_r2r);       \
    SHARDTENSOR_FFTW_FUNCTION(prefix, execute_dft);           \
    SHARDTENSOR_FFTW_FUNCTION(prefix, execute_dft_r2c);       \
    SHARDTENSOR_FFTW_FUNCTION(prefix, execute_dft_c2r);       \
    SHARDTENSOR_FFTW_FUNCTION(prefix, execute_r2r);           \
    SHARDTENSOR_FFTW_FUNCTION(prefix, destroy_plan);          \
    SHARDTENSOR_FFTW_FUNCTION(prefix, forget_wisdom);         \
  }
// NOLINTEND(bugprone-macro-parentheses)
SHARDTENSOR_DEFINE_FFTW(float, fftwf_, "libfftw3f");
SHARDTENSOR_DEFINE_FFTW(double, fftw_, "libfftw3");

template <typename Real>
const Fftw<Real>& private_fftw() {
  static const Fftw<Real> kLibrary;
  return kLibrary;
}

// FFTW aborts if it cannot allocate, so room is found beforehand. Its needs grow with the length,
// and with the largest prime factor, for which it convolves. To plan, version 3.3.10 takes up to 1
// complex number per unit of length and 5 per unit of that factor. To run, it takes up to 0.5 and
// 2.2.
struct FftwMemoryNeeds {
  FftwMemoryNeeds(int64_t n, int64_t complex_bytes) {
    int64_t prime = n;
    for (int64_t factor = 2; factor * factor <= prime; ++factor) {
      while (prime % factor == 0 && prime > factor) prime /= factor;
    }
    at_least = prime * complex_bytes;
    to_plan = (n + n / 4 + 6 * prime) * complex_bytes + (2 << 20);
    to_run = (n + 4 * prime) * complex_bytes;
  }

  int64_t at_least;
  int64_t to_plan;
  int64_t to_run;
};

// FFTW's planner is not thread-safe.
std::recursive_mutex planner_mutex;

// FFTW allocates while it runs, from its namespace's own C library, which has never seen a thread
// start. Before glibc 2.36, that library may conclude that its `malloc` needs no lock.
std::unique_lock<std::recursive_mutex> lock_for_old_glibc() {
  static const bool kIsOld = strverscmp(gnu_get_libc_version(), "2.36") < 0;
  return kIsOld ? std::unique_lock(planner_mutex) : std::unique_lock<std::recursive_mutex>();
}

// A block is some lines that follow each other in memory, each with `gap` elements after it.
struct LineBlock {
  TransformKind kind;
  int64_t n;
  int64_t lines;
  int64_t gap;
  std::optional<TrigKind> trig;

  int64_t length(bool of_output) const {
    return kind == (of_output ? TransformKind::kFromReal : TransformKind::kToReal) ? n / 2 + 1 : n;
  }
  int64_t line_step(bool of_output) const { return length(of_output) + gap; }

  friend bool operator==(const LineBlock&, const LineBlock&) = default;
};

fftw_r2r_kind fftw_kind_of(TrigKind kind) {
  constexpr std::array kCosines = {FFTW_REDFT00, FFTW_REDFT10, FFTW_REDFT01, FFTW_REDFT11};
  constexpr std::array kSines = {FFTW_RODFT00, FFTW_RODFT10, FFTW_RODFT01, FFTW_RODFT11};
  return (kind.is_sine ? kSines : kCosines)[kind.type - 1];
}

template <typename Real>
class FftwPlan {
 public:
  using Number = typename Fftw<Real>::Number;

  // Replicas have to get the same bits, so the plan is not timed and leaves no wisdom for the
  // next one. Timing would find nothing better for such blocks anyway.
  FftwPlan(const LineBlock& block, std::byte* in, std::byte* out)
      : block_(block), needs_(block.trig ? block.trig->period(block.n) : block.n, sizeof(Number)) {
    const bool is_real = block.length(false) != block.length(true);
    if (is_real && PrimeSplit<Real>::prime_of(block.n) != 0) split_.emplace(block.n);
    if (needs_.at_least > kSmallNeed) require_group_memory(needs_.at_least, "FFTW's plan");
    require_addresses(needs_.to_plan, "FFTW's plan");
    const fftw_iodim64 line = {block.n, 1, 1};
    const fftw_iodim64 batch = {block.lines, block.line_step(false), block.line_step(true)};
    const unsigned flags = FFTW_ESTIMATE;
    if (split_) {
      const int64_t columns = split_->columns();
      const fftw_iodim64 row = {columns, 1, 1};
      const fftw_iodim64 rows = {split_->rows(), columns, columns};
      handle_ = fftw_.plan_guru64_dft(
          1, &row, 1, &rows, as<Number>(in), as<Number>(out),
          block.kind == TransformKind::kFromReal ? FFTW_FORWARD : FFTW_BACKWARD, flags);
    } else if (block.trig) {
      const fftw_r2r_kind kind = fftw_kind_of(*block.trig);
      handle_ =
          fftw_.plan_guru64_r2r(1, &line, 1, &batch, as<Real>(in), as<Real>(out), &kind, flags);
    } else if (block.kind == TransformKind::kFromReal) {
      handle_ =
          fftw_.plan_guru64_dft_r2c(1, &line, 1, &batch, as<Real>(in), as<Number>(out), flags);
    } else if (block.kind == TransformKind::kToReal) {
      handle_ =
          fftw_.plan_guru64_dft_c2r(1, &line, 1, &batch, as<Number>(in), as<Real>(out), flags);
    } else {
      handle_ = fftw_.plan_guru64_dft(
          1, &line, 1, &batch, as<Number>(in), as<Number>(out),
          block.kind == TransformKind::kForward ? FFTW_FORWARD : FFTW_BACKWARD, flags);
    }
    fftw_.forget_wisdom();
    if (handle_ == nullptr)
      fail(ErrorCode::kUnavailable, "FFTW has no plan for the length %d", block.n);
  }
  FftwPlan(const FftwPlan&) = delete;
  FftwPlan& operator=(const FftwPlan&) = delete;
  ~FftwPlan() {
    const std::lock_guard lock(planner_mutex);
    fftw_.destroy_plan(handle_);
  }

  static std::shared_ptr<const FftwPlan> cached(const LineBlock& block, std::byte* in,
                                                std::byte* out) {
    static auto& recent = *new LruCache<LineBlock, std::shared_ptr<const FftwPlan>>(kMostPlans);
    const std::lock_guard lock(planner_mutex);
    return recent.get(block, [&] { return std::make_shared<const FftwPlan>(block, in, out); });
  }

  // Returns the most bytes that FFTW allocates within `run`.
  int64_t bytes_to_run() const { return needs_.to_run; }

  // Returns the size of the scratch memory for `run`, which has to start as zeros.
  int64_t scratch_bytes() const {
    return split_ ? 2 * matrix_bytes() + whole_lines(split_->scratch_length()) : 0;
  }

  void run(std::byte* in, std::byte* out, std::byte* scratch) const {
    const auto lock = lock_for_old_glibc();
    if (split_) return run_split(in, out, scratch);
    if (block_.trig) return fftw_.execute_r2r(handle_, as<Real>(in), as<Real>(out));
    if (block_.kind == TransformKind::kFromReal)
      return fftw_.execute_dft_r2c(handle_, as<Real>(in), as<Number>(out));
    if (block_.kind == TransformKind::kToReal)
      return fftw_.execute_dft_c2r(handle_, as<Number>(in), as<Real>(out));
    fftw_.execute_dft(handle_, as<Number>(in), as<Number>(out));
  }

 private:
  template <typename T>
  static T* as(std::byte* data) {
    return reinterpret_cast<T*>(data);
  }

  static int64_t whole_lines(int64_t reals) {
    return ceil_div(reals * int64_t{sizeof(Real)}, 64) * 64;
  }
  int64_t matrix_bytes() const { return whole_lines(2 * split_->rows() * split_->columns()); }

  void run_split(std::byte* in, std::byte* out, std::byte* scratch) const {
    using Complex = std::complex<Real>;
    std::byte* done = scratch + matrix_bytes();
    Real* work = as<Real>(done + matrix_bytes());
    const bool is_forward = block_.kind == TransformKind::kFromReal;
    for (int64_t index = 0; index < block_.lines; ++index) {
      Real* line = as<Real>(is_forward ? in : out) + index * block_.line_step(!is_forward);
      Complex* spectrum = as<Complex>(is_forward ? out : in) + index * block_.line_step(is_forward);
      is_forward ? split_->split(line, as<Complex>(scratch), work)
                 : split_->spread(spectrum, as<Complex>(scratch));
      fftw_.execute_dft(handle_, as<Number>(scratch), as<Number>(done));
      is_forward ? split_->collect(as<Complex>(done), spectrum)
                 : split_->merge(as<Complex>(done), line, work);
    }
  }

  const Fftw<Real>& fftw_ = private_fftw<Real>();
  LineBlock block_;
  FftwMemoryNeeds needs_;
  std::optional<PrimeSplit<Real>> split_;
  typename Fftw<Real>::Handle handle_;
};

// Copies a tile whose rows are lines that lie side by side in the tensor. The tensor is then
// visited in short runs far apart, which the CPU does not prefetch by itself.
template <size_t kBytes>
void copy_across(const Tile tile, bool is_reading) {
  constexpr int64_t kAhead = 8;
  using Item = std::array<std::byte, kBytes>;
  const Tile::Operand& far = is_reading ? tile.from : tile.to;
  for (int64_t i = 0; i < tile.columns; ++i) {
    const std::byte* later = far.at<std::byte>(0, std::min(i + kAhead, tile.columns - 1));
    for (int64_t line = 0; line < tile.rows; line += 64 / kBytes)
      __builtin_prefetch(later + line * far.row_step);
    for (int64_t line = 0; line < tile.rows; ++line)
      *tile.to.at<Item>(line, i) = *tile.from.at<Item>(line, i);
  }
}

// This is the input or the output of a transform. It uses the tensor's own memory where FFTW can
// work on that, and a buffer otherwise.
struct TransformEnd {
  bool is_direct(const Tile::Operand& lines) const {
    return is_stored_as_such && lines.step == buffer.step &&
           (lines.row_step == buffer.row_step || block.lines == 1) &&
           reinterpret_cast<intptr_t>(lines.data) % 64 == 0;
  }

  void copy(const Tile& tile, bool is_reading) const {
    if (block.gap == 0 || !is_stored_as_such) return converter(tile);
    (buffer.step == 16  ? copy_across<16>
     : buffer.step == 8 ? copy_across<8>
                        : copy_across<4>)(tile, is_reading);
  }

  const LineBlock& block;
  Tile::Operand buffer;
  bool is_stored_as_such;
  Converter converter;
};

template <typename Real>
bool transform_as(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                  const Tensor& in, int dim, Real scale) {
  if (private_fftw<Real>().copy == nullptr) return false;
  const Lines lines(out, in, dim);
  const int64_t n = (kind == TransformKind::kToReal ? out : in).shape()[dim];
  const int64_t run = lines.run();
  const bool are_side_by_side = run > 1 && lines.nest.loops[0].steps[0] < lines.steps[0];
  const int64_t most =
      are_side_by_side ? kMostLines : std::clamp<int64_t>(kBlockElements / n, 1, kMostLines);
  const LineBlock block = {kind, n, std::min(run, most), are_side_by_side ? kGap : 0, trig};
  const DType read =
      kind == TransformKind::kFromReal || trig ? dtype_of<Real>() : dtype_of<std::complex<Real>>();

  const int64_t blocks_per_run = ceil_div(run, block.lines);
  const int64_t blocks = lines.count() / run * blocks_per_run;
  const int64_t parts = std::min<int64_t>(blocks, kernel_threads());
  const int64_t bytes =
      ceil_div(block.lines * (n + block.gap) * 2 * int64_t{sizeof(Real)}, 64) * 64;
  const Buffer buffers(2 * parts * bytes);
  const auto plan = FftwPlan<Real>::cached(block, buffers.data(), buffers.data() + bytes);
  const Buffer scratches(parts * plan->scratch_bytes());
  if (plan->bytes_to_run() > kSmallNeed)
    require_addresses(plan->bytes_to_run() + (1 << 20), "FFTW's buffers");
  const bool has_room_for_all =
      affordable_threads(static_cast<int>(parts), plan->bytes_to_run()) == parts;

  parallel_for(
      parts, has_room_for_all ? out.numel() : 0, [&](int64_t first_part, int64_t last_part) {
        const auto end_at = [&](bool is_output, DType working, DType stored) {
          const int64_t item = item_size(working);
          std::byte* buffer = buffers.data() + (2 * first_part + (is_output ? 1 : 0)) * bytes;
          return TransformEnd{block,
                              {buffer, block.line_step(is_output) * item, item},
                              working == stored,
                              {working, stored}};
        };
        std::byte* scratch = scratches.data() + first_part * plan->scratch_bytes();
        std::memset(scratch, 0, plan->scratch_bytes());
        const TransformEnd input = end_at(false, read, in.dtype());
        const TransformEnd output = end_at(true, out.dtype(), out.dtype());
        for (int64_t index = blocks * first_part / parts; index < blocks * last_part / parts;
             ++index) {
          const int64_t within = index % blocks_per_run * block.lines;
          const int64_t count = std::min(block.lines, run - within);
          const Tile::Operand to = lines.at(0, index / blocks_per_run * run + within);
          const Tile::Operand from = lines.at(1, index / blocks_per_run * run + within);
          const bool is_whole = count == block.lines && block.gap == 0;
          // FFTW overwrites the input of a transform to real numbers.
          const bool reads_directly = is_whole && input.is_direct(from) &&
                                      kind != TransformKind::kToReal && from.data != to.data;
          const bool writes_directly = is_whole && output.is_direct(to);
          if (count < block.lines) std::memset(input.buffer.data, 0, bytes);
          if (!reads_directly)
            input.copy({count, block.length(false), input.buffer, from}, /*is_reading=*/true);
          const Tile::Operand& result = writes_directly ? to : output.buffer;
          plan->run(reads_directly ? from.data : input.buffer.data, result.data, scratch);
          for (int64_t line = 0; scale != 1 && line < count; ++line) {
            for (Real& part :
                 std::span(result.at<Real>(line), block.length(true) * result.step / sizeof(Real)))
              part *= scale;
          }
          if (!writes_directly)
            output.copy({count, block.length(true), to, result}, /*is_reading=*/false);
        }
      });
  return true;
}

}  // namespace

bool can_use_fftw() {
  return private_fftw<float>().copy != nullptr && private_fftw<double>().copy != nullptr;
}

bool transform_by_fftw(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                       const Tensor& in, int dim, double scale) {
  return real_dtype(out.dtype()) == DType::kFloat64
             ? transform_as(kind, trig, out, in, dim, scale)
             : transform_as(kind, trig, out, in, dim, static_cast<float>(scale));
}

}  // namespace shardtensor::internal::cpu

#else

namespace shardtensor::internal::cpu {

bool can_use_fftw() { return false; }

bool transform_by_fftw(TransformKind /*kind*/, std::optional<TrigKind> /*trig*/,
                       const Tensor& /*out*/, const Tensor& /*in*/, int /*dim*/, double /*scale*/) {
  return false;
}

}  // namespace shardtensor::internal::cpu

#endif
