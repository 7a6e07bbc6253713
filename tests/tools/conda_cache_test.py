"""The scripts' conda environments follow their lists of packages."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

# This stands in for micromamba. It makes the prefix and records its action and last package.
MANAGER = """#!/bin/bash
mkdir -p "$5" && echo "$1 ${!#}" >>"${0%/*}/calls"
"""


class CondaCacheTest(unittest.TestCase):
    def test_only_a_changed_list_is_installed_again(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "micromamba").write_text(MANAGER)
        (folder / "micromamba").chmod(0o755)
        env = {"PATH": f"{folder}{os.pathsep}{os.defpath}", "HOME": str(folder)}
        script = 'source tools/lib/install.sh && conda_install "$HOME/environment" "$@"'
        for packages in ["mpich"], ["mpich"], ["mpich", "fftw"], ["mpich", "fftw"]:
            command = ["bash", "-c", script, "test", *packages]
            subprocess.run(command, env=env, check=True, capture_output=True, timeout=60)
        self.assertEqual((folder / "calls").read_text(), "create mpich\ninstall fftw\n")
