"""Runs the manual's samples for PETSc, which is no dependency, if that is installed."""

import re
import subprocess
from pathlib import Path

from tests.support.programs import BRIDGE, ProgramTest

# The headers come from the working tree, which this link leads to.
ROOT = Path("README.md").resolve().parent
# The DLPack bridge has the whole library in it.
LIBRARY = Path(BRIDGE).resolve()
BUILD = """
source "$1/tools/lib/headers.sh" && link_headers "$1" include &&
mpicxx -std=c++20 -O1 -I. -Iinclude "$1/tests/manual/petsc_host.cc" -o host "$2" \
  $(pkg-config --cflags --libs PETSc)
"""


class PetscTest(ProgramTest):
    def test_vectors_are_adopted_in_petscs_order(self):
        if subprocess.run("pkg-config --exists PETSc", shell=True, check=False).returncode:
            self.skipTest("PETSc is not installed")
        # The blocks are marked "c++", which keeps them out of the samples that are always compiled.
        manual = "".join(page.read_text() for page in Path("docs").glob("*.md"))
        blocks = re.findall(r"(?s)```c\+\+\n(.*?)```", manual)
        samples = [block for block in blocks if "VecGetArray" in block]
        self.assertEqual(len(samples), 2)
        for number, sample in enumerate(samples):
            (self.folder / f"sample_{number}.inc").write_text(sample)
        self.succeed("bash", "-c", BUILD, "build", ROOT, LIBRARY)
        for ranks in (1, 2, 4):
            self.succeed(self.folder / "host", ranks=ranks)
