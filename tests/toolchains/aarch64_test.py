"""GCC cross-compiles for aarch64, and the kernels' cases pass under emulation."""

from tests.support.checkout import CACHE, provide, run
from tests.toolchains.builds import ToolchainTest

# The compiler's path is part of what Bazel caches by, so this folder stays the same.
ROOT = CACHE / "aarch64"
LIBRARIES = ROOT / "usr/lib/aarch64-linux-gnu"
PACKAGES = """catch2 libabsl-dev libdlpack-dev libfftw3-dev libgloo-dev libhwy-dev libnanoflann-dev
libopenblas-pthread-dev libopenmpi-dev nlohmann-json3-dev""".split()
# This unpacks Debian's packages for aarch64 into a folder, and installs nothing.
UNPACK = """
mkdir -p apt/lists/partial apt/archives/partial && touch apt/status
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$PWD/apt"
  -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends "$@"
for package in apt/archives/*.deb; do dpkg -x "$package" .; done
rm -r apt
# Absolute links, such as libm.so, would lead out of the folder.
find . -type l -lname '/*' -exec sh -c 'ln -sfn "$PWD$(readlink "$0")" "$0"' {} ';'
"""
FOLDERS = f"{LIBRARIES}:{LIBRARIES}/openblas-pthread:{ROOT}/lib/aarch64-linux-gnu"
SCRIPTS = {
    "gcc": f'exec aarch64-linux-gnu-gcc --sysroot={ROOT} -Wl,-rpath-link,{FOLDERS} "$@"',
    "mpicc": f"echo gcc -I{LIBRARIES}/openmpi/include -L{LIBRARIES}/openmpi/lib -lmpi",
}
RUNNERS = ["base", "tensor", "kernels", "ops", "stencil", "compile", "solvers", "nn"]


class Aarch64Test(ToolchainTest):
    def test_the_kernels_cases_pass(self):
        provide("install_packages", "g++-aarch64-linux-gnu", "qemu-user")
        if not (ROOT / "cross/bin").exists():
            ROOT.mkdir(exist_ok=True)
            run("bash", "-ec", UNPACK, "unpack", *PACKAGES, cwd=ROOT)
            (ROOT / "cross/bin").mkdir(parents=True)
        for name, line in SCRIPTS.items():
            (ROOT / "cross/bin" / name).write_text(f"#!/bin/sh\n{line}\n")
            (ROOT / "cross/bin" / name).chmod(0o755)
        self.bazel(
            "build",
            "--config=werror",
            "--config=cpu",
            *(f"//tests:{name}_runner" for name in RUNNERS),
            CC=ROOT / "cross/bin/gcc",
            MPI_HOME=ROOT / "cross",
            PKG_CONFIG_LIBDIR=f"{LIBRARIES}/pkgconfig:{LIBRARIES}/openblas-pthread/pkgconfig",
            PKG_CONFIG_SYSROOT_DIR=ROOT,
        )
        emulator = ["qemu-aarch64", "-L", ROOT, "-E", f"LD_LIBRARY_PATH={FOLDERS}"]
        for name in RUNNERS:
            with self.subTest(name):
                runner = self.clone / f"bazel-bin/tests/{name}_runner"
                output = run(*emulator, runner, "~[gpu]~[sweep]", cwd=self.folder)
                self.assertRegex(output, r"cases: [1-9]\d* passed, 0 failed")
