"""A bare Debian 13, which has GCC 14, Open MPI 5 and HDF5 1.14, builds and runs a clone."""

import os
import shutil

from tests.support.checkout import CACHE, provide, run
from tests.toolchains.builds import MPI_SUITES, ToolchainTest

# The tree gets this machine's way to its package servers, and a cache of objects of its own.
ENTER = """
tree=$1 cache=$2
shift 2
mkdir -p "$cache" "$tree/root/.cache/shardtensor/disk" "$tree/etc/ssl/certs"
cp -L /etc/resolv.conf /etc/hosts "$tree/etc"
cp -L /etc/ssl/certs/ca-certificates.crt "$tree/etc/ssl/certs"
mount --rbind "$tree" "$tree"
mount --bind "$cache" "$tree/root/.cache/shardtensor/disk"
for folder in dev proc sys; do mount --rbind "/$folder" "$tree/$folder"; done
export PATH=/usr/local/bin:/usr/bin:/usr/sbin
exec chroot "$tree" env -u XDG_CACHE_HOME HOME=/root "$@"
"""
# Bazel's own sandbox does not work in a chroot, and its server has to end with the test.
COMMANDS = f"""
cd /clone
echo 'build --spawn_strategy=local' >.bazelrc.user
trap '~/.cache/shardtensor/bin/bazel shutdown' EXIT
tools/run
apt-get install -y -qq --no-install-recommends python3-numpy iproute2 strace
~/.cache/shardtensor/bin/bazel test --keep_going //tests:io {" ".join(MPI_SUITES)}
"""


class Debian13Test(ToolchainTest):
    def test_the_example_runs_and_the_mpi_suites_pass(self):
        if os.geteuid() != 0:
            self.skipTest("debootstrap needs root")
        provide("install_programs", "debootstrap")
        tree = self.folder / "tree"
        run("/usr/sbin/debootstrap", "--variant=minbase", "trixie", tree, cwd="/")
        self.clone.rename(tree / "clone")
        if micromamba := shutil.which("micromamba"):
            shutil.copy(micromamba, tree / "usr/local/bin")
        # The mounts exist only in this namespace, so removing the tree cannot reach through them.
        enter = ["unshare", "--mount", "bash", "-ec", ENTER, "enter", tree, CACHE / "debian13"]
        output = run(*enter, "bash", "-ec", COMMANDS, cwd="/")
        self.assertLess(float(output.split("exact solution:")[1].split()[0]), 1e-5)
        self.assertTrue((tree / "clone/heat.png").exists())
