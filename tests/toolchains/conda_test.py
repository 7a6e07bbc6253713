"""A user with no root builds against MPICH and the newest libraries of conda-forge."""

import re

from tests.support.checkout import QUICK_BUILD, write_tutorial
from tests.toolchains.builds import ToolchainTest

TUTORIAL = """
export PATH=$PWD/env/bin:$PATH
c++ -O2 -ffp-contract=off wave.cc -o wave $(pkg-config --cflags --libs shardtensor-io)
export HYDRA_LAUNCHER=fork HYDRA_IFACE=lo UCX_TLS=self,sm FI_PROVIDER=tcp FI_TCP_IFACE=lo
timeout 200 mpiexec -n 3 ./wave >wave.txt
timeout 200 mpiexec -n 2 shardtensor doctor >doctor.txt
"""


class CondaTest(ToolchainTest):
    def test_one_command_builds_the_library_and_the_tutorial_runs_under_mpich(self):
        self.require_conda()
        printed = write_tutorial(self.folder / "wave.cc")
        report = self.run_without_root("clone/tools/install", "--conda", QUICK_BUILD, "env")
        # These are the parts that conda-forge lacks, or that the command does not install.
        self.assertEqual(
            set(re.findall(r"leaving out SHARDTENSOR_(\w+)", report)),
            {"CUDA", "FFTW_MPI", "GLOO"},
        )
        self.run_without_root("bash", "-ec", TUTORIAL)
        self.assertEqual((self.folder / "wave.txt").read_text(), printed)
        self.assertRegex((self.folder / "doctor.txt").read_text(), "(?s)MPICH.*passed")

    def test_a_folder_with_other_files_is_left_alone(self):
        self.require_conda()
        self.refuse("clone/tools/install", "--conda", "clone", saying=["no conda environment"])
        self.assertTrue((self.clone / "README.md").exists())
