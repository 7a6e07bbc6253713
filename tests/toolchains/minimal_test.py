"""GCC 11 builds the library as part of a CMake project, with every option off and no root."""

import re

from tests.support.checkout import QUICK_BUILD, STRICT_FLAGS, provide, write_tutorial
from tests.toolchains.builds import ToolchainTest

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
  return sum(x).item<int>() == 10 ? 0 : 1;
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
        errors = self.succeed("out/missing", ranks=2)
        for name in ("GLOO", "CUDA", "ZARR", "DLPACK"):
            self.assertEqual(len(re.findall(f"(?m)^.*SHARDTENSOR_{name}=ON", errors)), 2, errors)
        self.assertFalse((self.folder / "x.zarr").exists())
        diagnosis = self.succeed("out/clone/bin/shardtensor", "doctor", ranks=2)
        self.assertIn("passed", diagnosis)
        self.assertLessEqual(options, set(re.findall(r"SHARDTENSOR_\w+", diagnosis)))
        libraries = self.succeed("readelf", "-d", "out/clone/bin/shardtensor")
        needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+]+)", libraries))
        self.assertLessEqual(needed, {"absl", "c", "gcc", "ld", "m", "mpi", "stdc++"})
