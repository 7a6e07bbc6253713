"""Clang builds the library against MPICH, and its tests pass."""

from tests.support.checkout import provide, run
from tests.toolchains.builds import MPI_SUITES, MPICH, ToolchainTest


class ClangMpichTest(ToolchainTest):
    def test_a_library_that_cannot_be_loaded_beside_the_mpi_is_left_out(self):
        provide("conda_install", MPICH, "mpich")
        settings = {"MPI_HOME": str(MPICH)}
        self.refuse("clone/tools/lib/find_library.sh", "GLOO", env=settings, saying=["libibverbs"])
        report = run("cmake", "-S", "clone", "-B", "out", cwd=self.folder, **settings)
        self.assertRegex(report, "leaving out SHARDTENSOR_GLOO: it cannot be loaded.*libibverbs")

    def test_the_cases_and_the_mpi_suites_pass(self):
        provide("install_packages", "clang-19", "libomp-19-dev")
        provide("conda_install", MPICH, "mpich")
        self.bazel(
            "test",
            "--keep_going",
            "--config=werror",
            "--config=cpu",
            f"--test_env=PATH={MPICH}/bin:/usr/bin:/bin",
            # Debian's Gloo would otherwise bring a libibverbs that is too old for this MPICH.
            f"--test_env=LD_LIBRARY_PATH={MPICH}/lib",
            "//tests:folders",
            *MPI_SUITES,
            CC="clang-19",
            MPI_HOME=MPICH,
            LD_LIBRARY_PATH=MPICH / "lib",
        )
