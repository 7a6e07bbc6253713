"""Compares the samples of netcdf_reader with the steps that xarray selects."""

import json
import os
from pathlib import Path

from tests.support.programs import IO, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
READER_TOOLS = os.path.abspath("tests/shardtensor/io/netcdf_reader_tools.py")


class NetcdfReaderTest(ProgramTest):
    def steps(self, *words, ranks=0):
        lines = self.succeed(IO, "steps", *words, ranks=ranks).splitlines()
        return [json.loads(line) for line in lines]

    def test_files_of_all_formats_give_samples_along_a_named_dimension(self):
        if not PYTHON.exists():
            self.skipTest("tools/test could not install xarray")
        expected = json.loads(self.succeed(PYTHON, "-I", READER_TOOLS))
        self.assertEqual(len(expected), 6)
        for ranks in (1, 3):
            found = self.steps("run", "time", "u", "v", "time", "depth", ranks=ranks)
            self.assertEqual(found, expected)
        by_default = [
            {"left_out": "name", **{key: step[key] for key in ("file", "step", "u", "v")}}
            for step in expected
        ]
        self.assertEqual(self.steps("run", "time"), by_default)
        self.assertEqual(
            self.steps("run/a.nc", "x")[1]["u"], [1, 3, 5, 7, 9, 101, 103, 105, 107, 109]
        )
        self.assertEqual(len(self.steps("years", "time")), 2)
        for words, saying in [
            (["run/c.nc", "t"], ['dimension "t"', '"time", "x", "y"']),
            (["run/b.nc", "time"], ["no samples"]),
            (["run", "time", "u", "v", "name"], ['"name"', "no dtype"]),
            (["years", "time", "u", "v", "time"], ["2001.nc", "since 2001", "since 2000"]),
            (["forecasts", "time"], ['"valid"', "since 2001", "since 2000"]),
        ]:
            self.refuse(IO, "steps", *words, saying=saying)
