// This library lets a host that knows nothing of shardtensor read files through it, so that tests
// can build many hosts quickly. Each function prints one line: its result, or its error.

#include <shardtensor/io.h>

#include <iostream>

namespace st = shardtensor;

namespace {

void print_or_report(const std::function<void()>& print) {
  try {
    print();
  } catch (const st::Error& error) {
    std::cout << error.what();
  }
  std::cout << '\n' << std::flush;
}

void print_values(const st::Tensor& tensor) {
  for (const std::complex<double> value :
       tensor.astype(st::DType::kComplex128).to_vector<std::complex<double>>())
    std::cout << value.real() << (value.imag() != 0 ? "i " : " ");
}

}  // namespace

extern "C" void bridge_load(const char* path, const char* member) {
  print_or_report([&] {
    const st::DeviceMesh mesh(st::World::alone(), {1});
    print_values(st::load(path, mesh, {st::Replicate()}, {.member = member}).local());
  });
}

extern "C" void bridge_inspect(const char* path) {
  print_or_report([&] {
    for (const st::StoredEntry& entry : st::inspect(path))
      std::cout << entry.name << entry.attributes << entry.problem << ' ';
  });
}

// The reader keeps the file of the first call open until the program ends.
extern "C" void bridge_sample(const char* path, int index) {
  print_or_report([&] {
    static const st::data::Reader kReader = st::data::hdf5_reader(path);
    print_values(kReader[index]["x"].plain());
  });
}

extern "C" void bridge_convert(const char* path, const char* target, void (*after_block)()) {
  print_or_report([&] {
    st::convert(
        st::World::alone(), path, target,
        {.member = "x", .chunks = {2, 2}, .progress = [&](int64_t, int64_t) { after_block(); }});
    std::cout << "converted";
  });
}
