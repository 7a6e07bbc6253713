// A program to run under limits on memory and on CPU time.
//
//   sweep STEPS [NAME]   runs each operator in a new process, with more and more addresses to
//   spare,
//                        and prints its name and what became of each run. STEPS is per doubling
//   matmul RANKS         multiplies two matrices of 500x500, with ranks as threads
//   phases MIB           holds at most so much at a time, in tensors of changing sizes and then in
//   a
//                        vector. The ranks take turns
//   tensor MIB           fills a tensor with so much on each rank, and then a small one
//   index MIB            selects rows by an index of that size
//   threads              prints how many threads a large kernel starts

#include <shardtensor/shardtensor.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace st = shardtensor;

namespace {

constexpr int64_t kMiB = 1 << 20;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

st::DeviceMesh whole_job() { return {st::World::init(), {-1}}; }

// Small whole numbers, made with no kernel that would start threads.
template <typename T = double>
st::ShardTensor numbers(const st::DeviceMesh& mesh, const st::Shape& shape) {
  const st::ShardTensor x =
      st::empty(st::ShardSpec(mesh, shape, {st::Shard(0)}), st::dtype_of<T>());
  T* data = x.local().data<T>();
  for (int64_t at = 0, count = x.local().numel(); at < count; ++at)
    data[at] = static_cast<T>(at * at % 1009);
  return x;
}

st::ShardTensor definite(const st::DeviceMesh& mesh, int64_t side) {
  return st::from_function<double>(st::ShardSpec(mesh, {side, side}, {st::Replicate()}),
                                   [=](const st::Shape& i) { return i[0] == i[1] ? side : 1; });
}

// A case makes its operands, and returns the call that is to run under the limit.
using Call = std::function<st::ShardTensor()>;
using Case = std::function<Call(const st::DeviceMesh&)>;

template <typename T = double>
Case on_numbers(const st::Shape& shape, st::ShardTensor (*fn)(const st::ShardTensor&)) {
  return [=](const st::DeviceMesh& mesh) -> Call { return std::bind(fn, numbers<T>(mesh, shape)); };
}

Case on_definite(st::ShardTensor (*fn)(const st::ShardTensor&)) {
  return [=](const st::DeviceMesh& mesh) -> Call { return std::bind(fn, definite(mesh, 400)); };
}

std::map<std::string, Case> cases() {
  using X = const st::ShardTensor&;
  constexpr int64_t kLong = 1 << 19;
  constexpr int64_t kPrime = 131101;
  return {
      {"exp", on_numbers({kLong}, [](X x) { return exp(-x); })},
      {"cumsum", on_numbers({kLong}, [](X x) { return cumsum(x, 0); })},
      {"var", on_numbers({kLong / 2, 2}, [](X x) { return var(x, {1}); })},
      {"softmax", on_numbers({512, 1024}, [](X x) { return softmax(x, {1}); })},
      {"layer_norm", on_numbers({512, 1024}, [](X x) { return layer_norm(x, {1024}); })},
      {"unbind", on_numbers({8000, 1}, [](X x) { return unbind(x).back(); })},
      {"index_select", on_numbers<int64_t>({kLong}, [](X x) { return index_select(x, 0, x); })},
      {"index_add", on_numbers<int64_t>({kLong}, [](X x) { return index_add(x, 0, x, x); })},
      {"from_coo",
       on_numbers<int64_t>(
           {kLong},
           [](X x) { return transpose(st::SparseMatrix::from_coo(x.spec(), x, x, x))(x); })},
      {"masked_select", on_numbers({kLong}, [](X x) { return masked_select(x, x > 5); })},
      {"rebalance", on_numbers({kLong}, [](X x) { return st::rebalance({x}, x)[0]; })},
      {"knn", on_numbers({20000, 3}, [](X x) { return knn(x, x, 8).distances; })},
      {"deposit", on_numbers({kLong / 2, 2},
                             [](X x) { return deposit(x.spec(), x, 1, {.periodic = {true}}); })},
      {"signed_distance",
       on_numbers<int64_t>(
           {10000, 3},
           [](X x) {
             return signed_distance(sin(x * x), x % 10000, slice(x, 0, 0, 10)).distances;
           })},
      {"fft", on_numbers({531441}, [](X x) { return fft(x); })},
      {"fft of a prime length", on_numbers({kPrime}, [](X x) { return fft(x); })},
      {"rfft of rows", on_numbers({2, kPrime}, [](X x) { return rfft(x); })},
      {"matmul", on_numbers({300, 300}, [](X x) { return matmul(x, x); })},
      {"matmul of float32", on_numbers<float>({500, 500}, [](X x) { return matmul(x, x); })},
      {"solve", on_definite([](X a) { return solve(a, a); })},
      {"cholesky", on_definite([](X a) { return cholesky(a); })},
      {"solve_triangular", on_definite([](X a) { return solve_triangular(a, a); })},
      {"attention",
       on_numbers<float>({1, 600, 32}, [](X x) { return scaled_dot_product_attention(x, x, x); })},
      {"interpolate", on_numbers({1, 2, 256, 256},
                                 [](X x) { return interpolate(x, {.scale_factor = {2.0, 2.0}}); })},
      {"conv and backward",
       [](const st::DeviceMesh& mesh) -> Call {
         st::ShardTensor weight = numbers<float>(mesh, {16, 16, 3, 3});
         weight.set_requires_grad(true);
         return [weight, x = numbers<float>(mesh, {2, 16, 96, 96})] {
           sum(conv(x, weight)).backward();
           return weight.grad();
         };
       }},
  };
}

// Returns the limit that was in force.
rlimit leave_addresses(int64_t spare) {
  rlimit before = {};
  getrlimit(RLIMIT_AS, &before);
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit limit = {static_cast<rlim_t>(pages * getpagesize() + spare), before.rlim_max};
  setrlimit(RLIMIT_AS, &limit);
  return before;
}

// Runs in a child, which writes the sum of the result's magnitudes, or NaN for `kOutOfMemory`. A
// negative `spare` sets no limit.
[[noreturn]] void run_case(const Case& make, int64_t spare, double* outcome) {
  alarm(120);
  const Call call = make(whole_job());
  st::ShardTensor result;
  const rlimit before = spare < 0 ? rlimit() : leave_addresses(spare);
  try {
    result = call();
  } catch (const st::Error& error) {
    if (error.code() != st::ErrorCode::kOutOfMemory) throw;
  }
  if (spare >= 0) setrlimit(RLIMIT_AS, &before);
  *outcome = result.defined() ? sum(abs(result)).item<double>() : NAN;
  // Libraries may hang in their exit handlers.
  std::exit(0);
}

void sweep(int steps, const std::string& only) {
  auto* outcome = static_cast<double*>(
      mmap(nullptr, sizeof(double), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (const auto& [name, make] : cases()) {
    if (!name.starts_with(only)) continue;
    const auto status_with = [&maker = make, outcome](int64_t spare) {
      const pid_t child = fork();
      if (child == 0) run_case(maker, spare, outcome);
      int status = -1;
      waitpid(child, &status, 0);
      return status;
    };
    require(status_with(-1) == 0, "a case fails with no limit");
    const double expected = *outcome;
    std::string line = name + ":";
    for (int step = 0; step <= 12 * steps; ++step) {
      const auto spare = static_cast<int64_t>(std::exp2(18.0 + 1.0 * step / steps)) - kMiB / 4;
      if (const int status = status_with(spare); status != 0) {
        line += " status-" + std::to_string(status) + "-at-" + std::to_string(spare);
      } else if (std::isnan(*outcome)) {
        line += " refused";
      } else {
        line += std::abs(*outcome - expected) <= 1e-5 * expected ? " right" : " wrong";
      }
    }
    std::cout << line << '\n' << std::flush;
  }
}

void multiply(int ranks) {
  const auto on_rank = [](const st::World& world) {
    const st::DeviceMesh mesh(world, {-1});
    const st::ShardTensor x = st::full(st::ShardSpec(mesh, {500, 500}, {st::Shard(0)}), 2.0);
    const st::ShardTensor product = matmul(x, x);
    require(min(product).item<int>() == 2000 && max(product).item<int>() == 2000, "it is wrong");
  };
  ranks == 1 ? on_rank(st::World::init()) : st::run_ranks(ranks, on_rank);
}

void phases(int64_t peak) {
  const st::DeviceMesh mesh = whole_job();
  const auto in_turns = [&](const std::function<void()>& fn) {
    for (int rank = 0; rank < mesh.size(); ++rank) {
      mesh.world().agree([&] {
        if (rank == mesh.world().rank()) fn();
      });
    }
  };
  // No size is near enough to the one before for its blocks to be used again.
  for (const int64_t count : {1, 3, 9, 27, 81, 243, 2}) {
    in_turns([&] {
      std::vector<st::Tensor> held(count);
      for (st::Tensor& tensor : held) tensor = st::Tensor::zeros({peak / count}, st::DType::kUInt8);
    });
  }
  in_turns([&] {
    const std::vector<char> own(peak, 1);
    require(*static_cast<const volatile char*>(&own.back()) == 1, "the vector is wrong");
  });
}

void fill_tensor(int64_t bytes) {
  const st::DeviceMesh mesh = whole_job();
  try {
    mesh.world().agree(
        [&] { return st::full(st::ShardSpec(mesh, {bytes / 8}, {st::Replicate()}), 1.0); });
  } catch (const st::Error& error) {
    require(error.code() == st::ErrorCode::kOutOfMemory, error.what());
    std::cout << std::string(error.what()) + "\n";
  }
  const st::ShardTensor small = st::full(st::ShardSpec(mesh, {kMiB}, {st::Shard(0)}), 1.0);
  require(sum(small).item<int64_t>() == kMiB, "a sum is wrong");
}

void select_rows(int64_t bytes) {
  const st::ShardTensor index = numbers<int64_t>(whole_job(), {bytes / 8});
  index_select(index, 0, index);
}

void count_threads() {
  const auto threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  const st::DeviceMesh mesh = whole_job();
  const auto before = threads();
  exp(numbers(mesh, {8 * kMiB}));
  std::cout << std::to_string(threads() - before) + "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "sweep") {
    sweep(std::stoi(words.at(1)), words.size() > 2 ? words[2] : "");
  } else if (words.at(0) == "matmul") {
    multiply(std::stoi(words.at(1)));
  } else if (words.at(0) == "phases") {
    phases(std::stoi(words.at(1)) * kMiB);
  } else if (words.at(0) == "tensor") {
    fill_tensor(std::stoi(words.at(1)) * kMiB);
  } else if (words.at(0) == "index") {
    select_rows(std::stoi(words.at(1)) * kMiB);
  } else {
    count_threads();
  }
  return 0;
} catch (const std::exception& error) {
  const auto* ours = dynamic_cast<const st::Error*>(&error);
  const bool is_short = ours != nullptr && ours->code() == st::ErrorCode::kOutOfMemory;
  std::cerr << (is_short ? "out of memory: " : "error: ") << error.what() << '\n';
  return 1;
}
