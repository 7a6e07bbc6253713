"""What the tests of other toolchains share."""

import os
import re
import shutil

from tests.support.checkout import BAZEL, CACHE, ENV, clone_working_tree, run, scratch_folder
from tests.support.programs import ProgramTest

# These hold the conformance and property cases on the MPI backend, the faults, and how jobs start
# and end.
MPI_SUITES = [
    "//tests:mpirun_mpi_3_unshared",
    "//tests:mpirun_mpi_4",
    "//tests:faults",
    "//tests:job",
]
MPICH = CACHE / "mpich"
NOBODY = 65534


class ToolchainTest(ProgramTest):
    def setUp(self):
        self.folder = scratch_folder(self.addCleanup)
        self.clone = clone_working_tree(self.folder)

    def run_without_root(self, *words, **env):
        """Runs a command as a user who has no root, apt-get or sudo, and returns all it prints."""
        programs = self.folder / "programs"
        become_user = []
        if not programs.exists():
            programs.mkdir()
            for folder in ENV["PATH"].split(os.pathsep):
                for name in os.listdir(folder) if os.path.isdir(folder) else []:
                    if not re.match("apt|dpkg|sudo", name) and not (programs / name).is_symlink():
                        (programs / name).symlink_to(os.path.join(folder, name))
        if os.geteuid() == 0:
            run("chown", "-hR", f"{NOBODY}:{NOBODY}", self.folder, cwd="/")
            become_user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        own = {"HOME": self.folder, "TMPDIR": self.folder, "XDG_CACHE_HOME": self.folder / "cache"}
        env = {**own, "PATH": programs, **env}
        return run(*become_user, *words, cwd=self.folder, errors_too=True, **env)

    def bazel(self, command, *words, workspace=None, **env):
        """Runs Bazel in the clone or in `workspace`, with the cache that all clones share."""
        workspace = workspace or self.clone
        startup = [BAZEL, f"--output_base={self.folder}/bazel_{workspace.name}"]
        # Bazel leaves folders that cannot be written in, and a server.
        self.addCleanup(run, *startup, "clean", "--expunge", "--noenable_bzlmod", cwd=workspace)
        cached = ["--incompatible_strict_action_env", f"--disk_cache={CACHE}/disk"]
        # Lines of progress would push the errors out of a failure's report.
        words = (*cached, "--noshow_progress", *words)
        return run(*startup, command, *words, cwd=workspace, errors_too=True, **env)

    def require_conda(self):
        if not any(map(shutil.which, ["micromamba", "mamba", "conda"])):
            self.skipTest("there is no conda")
