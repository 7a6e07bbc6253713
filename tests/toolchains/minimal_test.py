"""GCC 11 builds the library as part of a CMake project, with every option off and no root."""

import re

from tests.support.checkout import QUICK_BUILD, STRICT_FLAGS, provide, run, write_tutorial
from tests.toolchains.builds import MPICH, ToolchainTest

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.21)
project(host CXX)
add_subdirectory(clone)
foreach(name wave missing)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE shardtensor::io)
endforeach()
"""
MISSING_PARTS = """
#include <shardtensor/io.h>
#include <iostream>
namespace st = shardtensor;
template <typename Call>
void attempt(Call call) try {
  call();
  std::cout << "no error\\n";
} catch (const st::Error& error) {
  std::cout << error.what() + std::string("\\n");
}
int main(int argc, char** argv) {
  st::World world = st::World::init(argc, argv);
  const st::DeviceMesh mesh(world, {-1});
  const st::ShardTensor x = st::arange(st::ShardSpec(mesh, {5}, {st::Shard(0)}));
  attempt([&] { st::DeviceMesh(world, {-1}, {.backend = st::Backend::kGloo}); });
  attempt([&] { st::DeviceMesh(world, {-1}, {.backend = st::Backend::kNccl}); });
  attempt([&] { st::save("x.zarr", x); });
  attempt([&] { return st::to_dlpack(x.local()); });
  for (const char* path : {"HDF5", "NETCDF", "NPZ", "JSON"})
    attempt([&] { return st::load(path, mesh, {st::Shard(0)}); });
  return sum(x).item<int>() == 10 ? 0 : 1;
}
"""
# These are the first bytes of a file of each format, by the option that it needs.
FILES = {"HDF5": b"\x89HDF\r\n\x1a\n", "NETCDF": b"CDF\1", "NPZ": b"PK\3\4", "JSON": b"{}"}
MPI_HOST = """
#include <mpi.h>
#include <shardtensor/shardtensor.h>
#include <iostream>
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    shardtensor::World::init(argc, argv);
  } catch (const shardtensor::Error& error) {
    std::cout << error.what();
  }
  MPI_Finalize();
}
"""


class MinimalTest(ToolchainTest):
    def test_the_tutorial_runs_and_missing_parts_are_named(self):
        provide("install_programs", "g++-11")
        printed = write_tutorial(self.folder / "wave.cc")
        (self.folder / "missing.cc").write_text(MISSING_PARTS)
        (self.folder / "CMakeLists.txt").write_text(CMAKE_LISTS)
        configure = ["cmake", "-S", ".", "-B", "out", QUICK_BUILD, "-DSHARDTENSOR_AUTO=OFF"]
        report = self.run_without_root(*configure, CXX="g++-11", CXXFLAGS=STRICT_FLAGS)
        options = set(re.findall(r"leaving out (\w+)", report))
        table = (self.clone / "tools/libraries.txt").read_text()
        names = ["CUDA", *re.findall(r"(?m)^[A-Z]\w+", table)]
        self.assertEqual(options, {f"SHARDTENSOR_{name}" for name in names})
        build = ["cmake", "--build", "out", "--parallel", 2, "--target"]
        self.run_without_root(*build, "all", "shardtensor_command")

        for ranks in (0, 3):
            self.assertEqual(self.succeed("out/wave", ranks=ranks), printed)
        for name, start in FILES.items():
            (self.folder / name).write_bytes(start)
        errors = self.succeed("out/missing", ranks=2)
        for name in ("GLOO", "CUDA", "ZARR", "DLPACK", *FILES):
            self.assertEqual(len(re.findall(f"(?m)^.*SHARDTENSOR_{name}=ON", errors)), 2, errors)
        self.assertFalse((self.folder / "x.zarr").exists())
        diagnosis = self.succeed("out/clone/bin/shardtensor", "doctor", ranks=2)
        self.assertIn("passed", diagnosis)
        self.assertLessEqual(options, set(re.findall(r"SHARDTENSOR_\w+", diagnosis)))
        libraries = self.succeed("readelf", "-d", "out/clone/bin/shardtensor")
        needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+]+)", libraries))
        self.assertLessEqual(needed, {"absl", "c", "gcc", "ld", "m", "mpi", "stdc++"})
        self.check_a_host_with_another_mpi_is_refused()

    def check_a_host_with_another_mpi_is_refused(self):
        provide("conda_install", MPICH, "mpich")
        (self.folder / "host.cc").write_text(MPI_HOST)
        flags = ["-std=c++20", "-Iout/clone/include", f"-I{MPICH}/include"]
        for library in (MPICH / "lib/libmpi.so", self.folder / "out/clone/lib/libshardtensor.so"):
            flags += [library, f"-Wl,-rpath,{library.parent}"]
        run("g++-11", "host.cc", "-o", "host", *flags, cwd=self.folder)
        printed = self.succeed("./host", env={"UCX_TLS": "self,sm"})
        self.assertRegex(printed, "built with Open MPI, but this program has loaded MPICH")
