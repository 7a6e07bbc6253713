// This program uses shardtensor beside libraries and threads of its own. Its status is 77 if it
// lacks a library or an option.
//
//   algebra STEP...        checks products and solvers at each STEP that is "solve", does one
//                          product at "multiply", prints the most cores that a thread may run on at
//                          "cores", and loads any other STEP as a global library
//   fftw-threads           transforms before and after giving FFTW three threads
//   fftw-cleanup           transforms before and after `fftw_cleanup`
//   pages                  prints the page faults of each thread but the first: for a fresh tensor,
//                          and then for one from the cache
//   first-tensor           prints the number of threads that a program's first tensor starts, and
//                          then that and an operator together

#include <dlfcn.h>
#include <sched.h>
#include <shardtensor/shardtensor.h>
#include <unistd.h>

#include <algorithm>
#include <complex>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardtensor/base/optional_parts.h"

namespace st = shardtensor;

namespace {

constexpr int kSkipped = 77;
// FFTW takes contiguous complex lines, and would share one of this length among its threads.
constexpr int64_t kLongLine = 1 << 16;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

void skip_without(st::internal::OptionalPart part) {
  if (!st::internal::has_part(part)) std::exit(kSkipped);
}

void* load_globally(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) std::exit(kSkipped);
  return library;
}

template <typename Function>
Function* function_of(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) std::exit(kSkipped);
  return reinterpret_cast<Function*>(address);
}

// Returns the minor page faults of each thread but the first, by its id.
std::map<std::string, int64_t> faults_of_other_threads() {
  constexpr int kFieldOfFaults = 10;
  std::map<std::string, int64_t> faults;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "stat");
    std::string field;
    for (int index = 0; index < kFieldOfFaults; ++index) status >> field;
    faults[task.path().filename()] = std::stoll(field);
  }
  faults.erase(std::to_string(getpid()));
  return faults;
}

st::ShardSpec whole_on(const st::DeviceMesh& mesh, const st::Shape& shape) {
  return st::ShardSpec(mesh, shape, {st::Replicate()});
}

st::ShardTensor noise(const st::DeviceMesh& mesh, const st::Shape& shape, st::DType dtype) {
  return st::astype(st::uniform(whole_on(mesh, shape), {.low = -1, .generator = st::Generator(1)}),
                    dtype);
}

void require_near(const st::ShardTensor& got, const st::ShardTensor& expected, const char* what) {
  require(st::max(st::abs(got - expected)).item<double>() < 1e-3, what);
}

void check_algebra(const st::DeviceMesh& mesh) {
  using enum st::DType;
  constexpr int64_t kSize = 70;
  const auto product = [](const st::ShardTensor& a, const st::ShardTensor& b) {
    return st::sum(st::unsqueeze(a, 2) * st::unsqueeze(b, 0), 1);
  };
  for (const st::DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128}) {
    const st::ShardTensor a = noise(mesh, {kSize, kSize}, dtype);
    const st::ShardTensor positive =
        product(a, st::transpose(a, 0, 1)) + st::eye(a.spec(), {.dtype = dtype});
    const st::ShardTensor factor = st::cholesky(positive);
    require_near(product(factor, st::transpose(factor, 0, 1)), positive, "cholesky is wrong");
    for (const int64_t columns : {1, 5}) {
      const st::ShardTensor b = noise(mesh, {kSize, columns}, dtype);
      require_near(st::matmul(a, b), product(a, b), "matmul is wrong");
      require_near(product(a, st::solve(a, b)), b, "solve is wrong");
      require_near(product(factor, st::solve_triangular(factor, b, {.upper = false})), b,
                   "solve_triangular is wrong");
    }
  }
}

void print_most_cores() {
  int most = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    cpu_set_t cores = {};
    sched_getaffinity(std::stoi(task.path().filename()), sizeof cores, &cores);
    most = std::max(most, CPU_COUNT(&cores));
  }
  std::cout << most << "\n";
}

void run_algebra_step(const st::DeviceMesh& mesh, const std::string& step) {
  if (step == "solve") {
    check_algebra(mesh);
  } else if (step == "multiply") {
    const st::ShardTensor a = noise(mesh, {4, 4}, st::DType::kFloat64);
    st::matmul(a, a);
  } else if (step == "cores") {
    skip_without(st::internal::OptionalPart::kOpenblas);
    print_most_cores();
  } else {
    load_globally(step);
  }
}

std::vector<std::complex<double>> spectrum(const st::DeviceMesh& mesh, int64_t n) {
  const st::ShardTensor line = noise(mesh, {n}, st::DType::kComplex128);
  const st::ShardTensor result = st::fft(line);
  require_near(st::ifft(result), line, "fft is wrong");
  return result.local().to_vector<std::complex<double>>();
}

// Transforms so many lengths that the cache drops all of its earlier plans.
void replace_plans(const st::DeviceMesh& mesh) {
  for (int64_t n = 1100; n < 1170; ++n) spectrum(mesh, n);
}

void transform_beside_threads(const st::DeviceMesh& mesh) {
  const auto before = spectrum(mesh, kLongLine);
  replace_plans(mesh);
  const size_t threads = faults_of_other_threads().size();
  void* fftw = load_globally("libfftw3_threads.so.3");
  function_of<int()>(fftw, "fftw_init_threads")();
  function_of<void(int)>(fftw, "fftw_plan_with_nthreads")(3);
  require(spectrum(mesh, kLongLine) == before, "the transform has other bits");
  require(faults_of_other_threads().size() == threads, "the transform started threads");
  require(function_of<int()>(fftw, "fftw_planner_nthreads")() == 3, "the host's setting changed");
}

void transform_beside_cleanup(const st::DeviceMesh& mesh) {
  const auto before = spectrum(mesh, kLongLine);
  for (int round = 0; round < 2; ++round) {
    function_of<void()>(load_globally("libfftw3.so.3"), "fftw_cleanup")();
    require(spectrum(mesh, kLongLine) == before, "the transform has other bits");
    replace_plans(mesh);
  }
}

void print_faults(const st::DeviceMesh& mesh) {
  // This starts the threads, which takes some faults too.
  const st::ShardTensor first = st::zeros(whole_on(mesh, {1 << 21}), st::DType::kFloat64);
  for (int round = 0; round < 2; ++round) {
    auto before = faults_of_other_threads();
    st::zeros(whole_on(mesh, {180 << 17}), st::DType::kFloat64);
    std::string line;
    for (const auto& [thread, faults] : faults_of_other_threads())
      line += std::to_string(faults - before[thread]) + " ";
    if (mesh.world().rank() == 0) std::cout << line << "\n";
  }
}

void print_started_threads(const st::DeviceMesh& mesh) {
  const size_t before = faults_of_other_threads().size();
  const st::ShardTensor first = st::zeros(whole_on(mesh, {1 << 22}), st::DType::kFloat64);
  std::cout << faults_of_other_threads().size() - before << " ";
  st::exp(first);
  std::cout << faults_of_other_threads().size() - before << "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  using enum st::internal::OptionalPart;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const st::World world = st::World::init();
  const st::DeviceMesh mesh(world, {-1});
  if (words.at(0) == "algebra") {
    for (const std::string& step : std::span(words).subspan(1)) run_algebra_step(mesh, step);
  } else if (words.at(0) == "fftw-threads") {
    transform_beside_threads(mesh);
  } else if (words.at(0) == "fftw-cleanup") {
    transform_beside_cleanup(mesh);
  } else if (words.at(0) == "pages") {
    skip_without(kOpenmp);
    print_faults(mesh);
  } else {
    skip_without(kOpenmp);
    print_started_threads(mesh);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " + std::string(error.what()) + "\n";
  return 1;
}
