"""Clang builds the library against MPICH, and its tests pass."""

from tests.support.checkout import CACHE, provide
from tests.toolchains.builds import MPI_SUITES, ToolchainTest

MPICH = CACHE / "mpich"


class ClangMpichTest(ToolchainTest):
    def test_the_cases_and_the_mpi_suites_pass(self):
        provide("install_packages", "clang-19", "libomp-19-dev")
        provide("conda_install", MPICH, "mpich")
        self.bazel(
            "test",
            "--keep_going",
            "--config=werror",
            "--config=cpu",
            f"--test_env=PATH={MPICH}/bin:/usr/bin:/bin",
            "//tests:folders",
            *MPI_SUITES,
            CC="clang-19",
            MPI_HOME=MPICH,
        )
