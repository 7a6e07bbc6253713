"""Compares the decoding of packed and missing values with xarray's."""

import json
import os
from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, IO, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
XARRAY_TOOLS = os.path.abspath("tests/shardtensor/io/xarray_tools.py")


class XarrayTest(ProgramTest):
    def setUp(self):
        super().setUp()
        if not PYTHON.exists():
            self.skipTest("tools/test could not install xarray")
        self.names = json.loads(self.succeed(PYTHON, "-I", XARRAY_TOOLS))

    def assert_same(self, found, expected):
        expected = np.load(self.folder / expected)
        expected = expected.astype(expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(np.load(self.folder / found), expected, found, strict=True)

    def test_load_gives_the_values_and_dtypes_of_xarray_unless_raw(self):
        cases = [(path, name) for path in ("in.nc", "v2.zarr", "v3.zarr") for name in self.names]
        lines = [f"{path}\t{name}\tgot-{path}-{name}.npy\n" for path, name in cases]
        (self.folder / "list").write_text("".join(lines))
        for ranks in (1, 4):
            self.succeed(IO, "copy", "list", ranks=ranks)
            for path, name in cases:
                self.assert_same(f"got-{path}-{name}.npy", f"{path}-{name}.npy")
        self.succeed(IO, "copy", "list", "raw", ranks=2)
        for path, name in cases:
            self.assert_same(f"got-{path}-{name}.npy", f"raw-{name}.npy")

    def test_convert_decodes_for_npy_unless_raw(self):
        self.succeed(COMMAND, "convert", "one.nc", "netcdf.zarr", "--member=t")
        for source in (["one.nc", "--member=t"], ["one.zarr"], ["netcdf.zarr"]):
            self.succeed(COMMAND, "convert", *source, "o.npy", ranks=2)
            np.testing.assert_array_equal(np.load(self.folder / "o.npy"), [280.5, np.nan, 290.25])
            self.succeed(COMMAND, "convert", *source, "o.npy", "--raw")
            self.assertEqual(np.load(self.folder / "o.npy").tolist(), [50, -32767, 1025])

    def test_convert_to_zarr_gives_the_same_data_set_in_xarray(self):
        paths = []
        for source in ("v2.zarr", "v3.zarr", "one.zarr"):
            self.succeed(COMMAND, "convert", source, f"new-{source}", ranks=2)
            paths += [source, f"new-{source}"]
        self.succeed(PYTHON, "-I", XARRAY_TOOLS, *paths)
