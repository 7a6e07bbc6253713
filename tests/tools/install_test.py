"""Installs from a clone of the working tree, deletes the clone, and builds hosts on the result."""

import os
import re
import shlex
import shutil
import tarfile
import unittest
from pathlib import Path

from tests.support.checkout import (
    ENV,
    NVCC,
    QUICK_BUILD,
    ROOT,
    STRICT_FLAGS,
    clone_working_tree,
    run,
    scratch_folder,
)
from tests.support.programs import BRIDGE, COMMAND, ProgramTest
from tests.tools.host.check import check_host

# Optimising the library and compiling all the examples take minutes, so only one target does that.
IS_FULL = os.environ.get("SHARDTENSOR_TEST_FULL_INSTALL") == "1"
FAKE_CUDA = Path("tests/fake_cuda/libfake_cuda.so")
if FAKE_CUDA.exists():
    ENV["PATH"] += os.pathsep + os.path.dirname(NVCC)

CUDA_HOST = """
#include <shardtensor/cuda.h>
#include <iostream>
namespace st = shardtensor;
int main(int, char** argv) try {
  const st::DeviceMesh mesh(st::World::alone(), {1}, {.backend = st::parse_backend(argv[1])});
  const st::ShardSpec spec(mesh, {5}, {st::Shard(0)});
  const st::ShardTensor u = with_halo(st::full(spec, 2.0f), {.width = {1}});
  const st::ShardTensor v = st::empty_like(u);
  st::stencil<float>(v, u, [] SHARDTENSOR_FN(st::At<float> at) { return at(-1) + at(1); });
  std::cout << sum(v).item<int>();
} catch (const st::Error& error) {
  std::cout << error.what();
}
"""
IO_HOST = """
#include <shardtensor/io.h>
#include <iostream>
namespace st = shardtensor;
int main() try {
  const st::DeviceMesh mesh(st::World::alone(), {1});
  st::save("a.zarr", st::arange(st::ShardSpec(mesh, {5}, {st::Shard(0)})));
  std::cout << sum(st::load("a.zarr", mesh, {st::Shard(0)})).item<int>();
  st::CheckpointReader(mesh.world(), "a.zarr");
} catch (const st::Error& error) {
  std::cout << error.what();
}
"""
CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.16)
project(host CXX)
find_package(MPI REQUIRED)
find_package(shardtensor 99 QUIET)
if(shardtensor_FOUND)
  message(FATAL_ERROR "a later release was asked for")
endif()
find_package(shardtensor REQUIRED)
add_executable(host host.cc)
target_include_directories(host PRIVATE .)
target_link_libraries(host PRIVATE MPI::MPI_CXX shardtensor::shardtensor)
"""
TEMPLATE_HELPERS = {
    "run_compiled",
    "run_cell_kernel",
    "fail_subscript",
    "leave_stencil_function",
    "probed_cell",
    "check_temporary",
    "fill_if_identity",
}


def symbols(*words, kinds):
    """Maps the mangled names that nm lists to their readable forms."""
    listings = [run("nm", "-p", "--defined-only", *form, *words, cwd="/") for form in ([], ["-C"])]
    found = [re.findall(rf"(?m)^\w+ [{kinds}] (.*)$", listing) for listing in listings]
    return dict(zip(*found, strict=True))


class InstallTest(ProgramTest):
    @classmethod
    def setUpClass(cls):
        cls.top = top = scratch_folder(cls.addClassCleanup)
        clone_working_tree(top)
        options = [] if IS_FULL else [QUICK_BUILD, "--define=cuda_archs=80"]
        options += [] if FAKE_CUDA.exists() else ["--config=cpu"]
        env = {"XDG_CACHE_HOME": top / "cache", **({} if IS_FULL else {"CXXFLAGS": STRICT_FLAGS})}
        (top / "first prefix/lib64").mkdir(parents=True)
        (top / "first prefix/lib").symlink_to("lib64")
        run("clone/tools/install", *options, "first prefix", cwd=top, **env)
        run("clone/tools/install", *options, "--archive", "out/a:b.tar.gz", cwd=top, **env)
        shutil.rmtree(top / "clone")
        shutil.rmtree(top / "cache")
        cls.prefix = (top / "first prefix").rename(top / "moved prefix")

    def build_with_cmake(self, source, prefix, *options):
        options = (f"-DCMAKE_PREFIX_PATH={prefix}", *options)
        run("cmake", "-S", source, "-B", "build", *options, cwd=self.folder)
        run("cmake", "--build", "build", "--parallel", 2, cwd=self.folder)

    def test_a_host_builds_with_pkg_config(self):
        search = str(self.prefix / "lib/pkgconfig")
        flags = run(
            "pkg-config", "--cflags", "--libs", "shardtensor", cwd="/", PKG_CONFIG_PATH=search
        )
        source = ROOT / "tests/tools/host/host.cc"
        strict = ["-Wall", "-Wextra", "-Werror", "-DOMPI_SKIP_MPICXX"]
        run("mpicxx", *strict, source, "-o", "host", *shlex.split(flags), cwd=self.folder)
        check_host(self, self.folder / "host")

    def test_a_host_builds_with_cmake(self):
        shutil.copytree(ROOT / "tests/tools/host", self.folder / "source")
        (self.folder / "source/CMakeLists.txt").write_text(CMAKE_LISTS)
        self.build_with_cmake("source", self.prefix)
        check_host(self, self.folder / "build/host")

    def test_a_host_links_the_io_part(self):
        (self.folder / "source").mkdir()
        (self.folder / "source/host.cc").write_text(IO_HOST)
        (self.folder / "source/CMakeLists.txt").write_text(
            CMAKE_LISTS.replace("::shardtensor", "::io")
        )
        self.build_with_cmake("source", self.prefix)
        search = str(self.prefix / "lib/pkgconfig")
        flags = run(
            "pkg-config", "--cflags", "--libs", "shardtensor-io", cwd="/", PKG_CONFIG_PATH=search
        )
        run("g++", "source/host.cc", "-o", "host", *shlex.split(flags), cwd=self.folder)
        for program in ("build/host", "./host"):
            self.assertRegex(self.succeed(program), "^10.*not a checkpoint")

    def test_a_host_builds_with_nvcc_and_finds_the_cuda_part(self):
        if not FAKE_CUDA.exists():
            self.skipTest("this build has no CUDA part")
        (self.folder / "host.cu").write_text(CUDA_HOST)
        (self.folder / "prefix").symlink_to(self.prefix)
        search = str(self.folder / "prefix/lib/pkgconfig")
        flags = run(
            "pkg-config", "--cflags", "--libs", "shardtensor", cwd="/", PKG_CONFIG_PATH=search
        )
        strict = ["--extended-lambda", "-Werror=all-warnings"]
        run(NVCC, *strict, "host.cu", "-o", "host", *shlex.split(flags), cwd=self.folder)
        env = {"CUDA_VISIBLE_DEVICES": "", "RUNFILES_DIR": ""}
        self.assertEqual(self.succeed("./host", "gloo", env=env), "16")
        self.assertRegex(self.succeed("./host", "nccl", env=env), "no NVIDIA driver|finds no GPU")
        dynamic = run("readelf", "-d", self.prefix / "lib/libshardtensor.so", cwd="/")
        self.assertNotRegex(dynamic, "cuda|nccl")

    def test_the_example_builds_on_the_archive(self):
        with tarfile.open(self.top / "out/a:b.tar.gz", "r:gz") as archive:
            archive.extractall(self.folder / "unpacked")
        (prefix,) = (self.folder / "unpacked").iterdir()
        version = self.succeed(prefix / "bin/shardtensor", "--version")
        self.assertEqual(version, prefix.name.replace("-", " ") + "\n")
        self.build_with_cmake(ROOT / "examples/embed", prefix)
        self.assertIn("wrote embed.npy", self.succeed("build/embed", ranks=3))

    @unittest.skipUnless(IS_FULL, "the target install_all runs this")
    def test_a_copy_of_the_examples_builds_on_the_prefix(self):
        copy = shutil.copytree(ROOT / "examples", self.folder / "my examples")
        self.build_with_cmake(copy, self.prefix, QUICK_BUILD)
        names = {path.stem for path in copy.glob("*/*.cc") if path.stem == path.parent.name}
        programs = {path.name for path in (self.folder / "build/bin").iterdir()}
        # The folder series holds a library, although it has a series.cc.
        self.assertEqual(programs, names - {"series"})
        output = self.succeed("build/bin/heat", "--size=20", "--steps=10", ranks=2)
        self.assertLess(float(output.split("exact solution:")[1]), 1e-13)

    def test_the_library_is_versioned_and_exports_just_the_interface(self):
        library = self.prefix / "lib/libshardtensor.so"
        self.assertRegex(library.resolve().name, r"\.so\.\d+\.\d+\.\d+$")
        dynamic = run("readelf", "-d", library, cwd="/")
        self.assertIn(f"soname: [{os.readlink(library)}]", dynamic)
        self.assertNotRegex(dynamic, f"{self.top}|hdf5|zstd|blosc|zip")

        exported = symbols("-D", library, kinds="A-Za-z")
        ours = r"_Z(N[KRO]*|T[ISV]N)11shardtensor|(_ZGV[b-e]N\d+v+_)?shardtensor_"
        self.assertEqual([name for key, name in exported.items() if not re.match(ours, key)], [])
        helpers = (re.match(r"shardtensor::internal::(\w+)", name) for name in exported.values())
        needed = run("nm", "-DCu", library.with_name("libshardtensor_io.so"), cwd="/")
        for_io = set(re.findall(r" U shardtensor::internal::(\w+)", needed))
        self.assertEqual({match[1] for match in helpers if match}, TEMPLATE_HELPERS | for_io)
        internal = [name for name in exported.values() if name.startswith("shardtensor::internal")]
        self.assertEqual([name for name in internal if "[abi:exported]" not in name], [])
        # The DLPack bridge has the whole library in it, with nothing hidden.
        defined = symbols("-D", BRIDGE, kinds="T")
        public = {
            key for key, name in defined.items() if re.match("shardtensor::(?!internal)", name)
        }
        self.assertGreater(len(public), 100)
        self.assertEqual(public - exported.keys(), set())

    def test_the_headers_need_only_the_standard_library(self):
        headers = sorted((self.prefix / "include").rglob("*.h"))
        self.assertEqual(os.listdir(self.prefix / "include"), ["shardtensor"])
        foreign = [
            (header.name, name)
            for header in headers
            for name in re.findall(r"#include <(.*[./].*)>", header.read_text())
        ]
        self.assertEqual(foreign, [("cuda.h", "cuda_runtime.h"), ("mpi.h", "mpi.h")])

    def test_the_command_works_where_it_is(self):
        report = self.succeed(self.prefix / "bin/shardtensor", "doctor", ranks=2)
        self.assertIn("passed", report)
        # CMake has found every library that Bazel has.
        built_by_bazel = self.succeed(COMMAND, "doctor", ranks=2)
        left_out = [re.findall(r"(SHARDTENSOR_\w+) \(", text) for text in (report, built_by_bazel)]
        self.assertEqual(*left_out)

    def test_bad_arguments_are_refused_before_the_build(self):
        (self.folder / "file").touch()
        for words, saying in [
            ([], "usage"),
            (["a", "b"], "two prefixes"),
            (["--prefix=a"], "no option"),
            (["--archive"], "takes a file"),
            (["--archive", "."], "is a folder"),
            (["file/prefix"], "cannot write"),
            (["--conda", "--archive", "a.tar"], "makes no archive"),
        ]:
            self.refuse(ROOT / "tools/install", *words, saying=[saying])
