"""Compares array2string with NumPy's, whose notation for float32 dates from NumPy 2.3."""

import json
import os
from pathlib import Path

from tests.support.programs import IO, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
TOOLS = os.path.abspath("tests/shardtensor/io/printing_tools.py")
CASES = 1500 * int(os.environ.get("SHARDTENSOR_TEST_EFFORT", "1"))


class PrintingTest(ProgramTest):
    def test_values_are_printed_as_numpy_prints_them(self):
        if not PYTHON.exists():
            self.skipTest("tools/test could not install a recent NumPy")
        expected = json.loads(self.succeed(PYTHON, "-I", TOOLS, CASES))
        lines = (self.folder / "list").read_text().splitlines()
        printed = self.succeed(IO, "print", "list", ranks=3).split(";")[:-1]
        self.assertEqual(len(printed), 2 * CASES)
        for line, text, local, sharded in zip(
            lines, expected, printed[::2], printed[1::2], strict=True
        ):
            self.assertEqual(local, text, line)
            self.assertEqual(sharded, text, line)
