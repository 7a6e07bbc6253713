"""Lets the tests of a class share the samples that a script writes under h5py and xarray."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, IO, PATIENCE, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"


class SamplesTest(ProgramTest):
    """The script lists its samples in expected.json, each with a file and a name."""

    script = ""

    @classmethod
    def setUpClass(cls):
        if not PYTHON.exists():
            raise unittest.SkipTest("tools/test could not install xarray and h5py")
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))
        cls.addClassCleanup(scratch.cleanup)
        cls.samples = Path(scratch.name)
        subprocess.run([PYTHON, "-I", cls.script], cwd=cls.samples, timeout=PATIENCE, check=True)
        cls.expected = json.loads((cls.samples / "expected.json").read_text())

    def check_loads(self, ranks, env=None):
        """Loads each sample that has values, by rows or by columns in turn."""
        arrays = [entry for entry in self.expected if "values" in entry]
        lines = [
            f"{self.samples / one['file']}\t{one['name']}\t{one['values']}\n" for one in arrays
        ]
        (self.folder / "list").write_text("".join(lines))
        self.succeed(IO, "copy", "list", ranks=ranks, env=env)
        for entry in arrays:
            found, wanted = (
                np.load(root / entry["values"]) for root in (self.folder, self.samples)
            )
            np.testing.assert_array_equal(found, wanted, str(entry), strict=True)

    def listing(self, file, env=None):
        """Returns what `inspect` says of each member, with its dimensions and its attributes."""
        path = str(self.samples / file)
        text = self.succeed(COMMAND, "inspect", path, env=env).removeprefix(path)
        entries = re.findall(
            r"^(\S*): (.*\n(?:  dimensions: .*\n)?)(?:  (.*)\n)?", text, re.MULTILINE
        )
        return {name: (line, json.loads(attributes or "{}")) for name, line, attributes in entries}

    def check_stack(self, file, wanted):
        """Reads a stack's field "x" with `hdf5_reader`, in cyclic windows of 3 elements."""
        windows = np.array(self.succeed(IO, "samples", self.samples / file, "h5").split(), int)
        for window, row in zip(windows.reshape(-1, 3), wanted, strict=True):
            np.testing.assert_array_equal(window, np.roll(row, -list(row).index(window[0]))[:3])
