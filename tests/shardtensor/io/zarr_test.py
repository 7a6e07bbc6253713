"""Reads Zarr as xarray and zarr-python write it, and has xarray open what convert writes."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, IO, PATIENCE, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
ZARR_TOOLS = os.path.abspath("tests/shardtensor/io/zarr_tools.py")
WORDS = [["Zürich", "", '"a"\n'], ["東京", "x", "😀"]]


class ZarrTest(ProgramTest):
    @classmethod
    def setUpClass(cls):
        if not PYTHON.exists():
            raise unittest.SkipTest("tools/test could not install xarray")
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))
        cls.addClassCleanup(scratch.cleanup)
        cls.samples = Path(scratch.name)
        words = [PYTHON, "-I", ZARR_TOOLS, "write"]
        cls.written = json.loads(subprocess.check_output(words, cwd=cls.samples, timeout=PATIENCE))

    def assert_loaded(self, cases):
        """Each case has a path among the samples, a member and the values that belong there."""
        for ranks in (1, 3):
            lines = [
                f"{self.samples / path}\t{member}\t{ranks}-{index}.npy\n"
                for index, (path, member, _) in enumerate(cases)
            ]
            (self.folder / "list").write_text("".join(lines))
            self.succeed(IO, "copy", "list", ranks=ranks)
            for index, (path, member, expected) in enumerate(cases):
                np.testing.assert_array_equal(
                    np.load(self.folder / f"{ranks}-{index}.npy"),
                    expected.astype(expected.dtype.newbyteorder("=")),
                    f"{path} {member}",
                    strict=True,
                )

    def copy_of(self, name):
        copy = shutil.copytree if (self.samples / name).is_dir() else shutil.copy
        return Path(copy(self.samples / name, self.folder / name))

    def test_filters_codecs_archives_and_consolidated_metadata_give_zarr_pythons_values(self):
        self.assertEqual(len(self.written["codings"]), 49)
        self.assert_loaded(
            [
                *(
                    (path, name, np.load(self.samples / f"{path}-{name}.npy"))
                    for path, name in self.written["codings"]
                ),
                *((path, "u", np.arange(12.0).reshape(4, 3)) for path in self.written["stores"]),
                ("twice.zip", "", np.arange(6.0)),
            ]
        )

    def test_a_damaged_chunk_is_an_error_under_every_codec(self):
        store = self.copy_of("c2")
        for name in ("crc32", "crc32_end", "crc32c", "adler32", "fletcher32"):
            content = bytearray((store / name / "1.1").read_bytes())
            content[6] ^= 1
            (store / name / "1.1").write_bytes(content)
            self.refuse(COMMAND, "convert", store / name, "o.npy", saying=["1.1", "sum differs"])
        for name, cause in [("shuffle", "LZ4"), ("quantize", "BZ2"), ("astype", "an element")]:
            os.truncate(store / name / "1.1", 21)
            self.refuse(COMMAND, "convert", store / name, "o.npy", saying=["1.1", cause])
        archive = self.copy_of("twice.zip")
        content = bytearray(archive.read_bytes())
        content[content.index(np.arange(6.0).tobytes())] ^= 1
        archive.write_bytes(content)
        (self.folder / "list").write_text("twice.zip\t\to.npy\n")
        self.refuse(IO, "copy", "list", saying=["c/0", "CRC"], ranks=3)

    def test_a_converted_data_set_is_the_same_in_xarray_with_its_texts(self):
        targets = []
        for index, path in enumerate([*self.written["stores"], self.folder / "0.zarr"]):
            targets.append(f"{index}.zarr")
            ranks = 3 if index in (0, 5) else 0
            output = self.succeed(COMMAND, "convert", self.samples / path, targets[-1], ranks=ranks)
            self.assertNotIn("left out", output)
        self.succeed(PYTHON, "-I", ZARR_TOOLS, "check", *targets)
        listing = self.succeed(COMMAND, "inspect", self.samples / "v3.zip")
        self.assertIn("label: text [2, 3] (Zarr v3, vlen-utf8, zstd)\n", listing)
        self.assertIn("dimensions: side, station\n", listing)

    def test_xarray_opens_what_convert_writes_and_the_rest_is_reported(self):
        for source, more in [
            ("odd2.zarr", {"long", "many"}),
            ("odd3.zarr", {"long", "many"}),
            ("odd.npz", {"objects"}),
        ]:
            output = self.succeed(COMMAND, "convert", self.samples / source, f"{source}.zarr")
            left_out = set(re.findall(r'left out "(\w+)", which holds', output))
            self.assertEqual(left_out, {"binary", "days", "records", *more}, output)
        np.save(self.folder / "five.npy", np.arange(5))
        self.succeed(COMMAND, "convert", "five.npy", "lone.zarr")
        # A lone array replaces another, whatever their names.
        self.succeed(COMMAND, "convert", self.samples / "v2.zip", "named.zarr", "--member=u")
        self.succeed(COMMAND, "convert", self.samples / "odd.npz", "named.zarr", "--member=g/b")
        self.succeed(COMMAND, "convert", "lone.zarr", "odd.npz.zarr/more")
        names = ["odd2.zarr.zarr", "odd3.zarr.zarr", "odd.npz.zarr", "lone.zarr", "named.zarr"]
        found = json.loads(self.succeed(PYTHON, "-I", ZARR_TOOLS, "describe", *names))

        for name in names[:3]:
            self.assertEqual(found[name]["a"], [["dim_0"], [0, 1, 2]])
            self.assertEqual(found[name]["dim_1"], [[], 1.5])
            self.assertEqual(found[name]["g/b"], [["dim_0_2", "dim_1_3"], [[1] * 3] * 2])
            self.assertEqual(
                found[name]["fixed"], [["dim_0_4", "dim_1_3"], WORDS + [["none"] * 3] * 2]
            )
        for name in names[:2]:
            self.assertEqual(found[name]["variable"][1][:2], WORDS)
            self.assertTrue(np.isnan(found[name]["variable"][1][2:]).all())
        self.assertEqual(found["odd.npz.zarr"]["c%5Cd"], [[], 7])
        self.assertEqual(found["odd.npz.zarr"]["code"][1], ["ab", ""])
        self.assertEqual(found["odd.npz.zarr"]["empty"], [["dim_0_0", "dim_1_2"], []])
        self.assertEqual(found["lone.zarr"], {"data": [["dim_0"], [0, 1, 2, 3, 4]]})
        self.assertEqual(found["named.zarr"], {"b": [["dim_0", "dim_1"], [[1] * 3] * 2]})
        self.assertEqual(found["odd.npz.zarr"]["more"], [["dim_0_5"], [0, 1, 2, 3, 4]])

    def test_a_damaged_member_stops_convert(self):
        store = self.copy_of("v3.zarr")
        self.succeed(COMMAND, "convert", store, "ours.zarr")
        (self.folder / "ours.zarr/label/c/0/0").unlink()
        self.refuse(
            COMMAND, "convert", "ours.zarr", "o.zarr", saying=["label", "missing the chunk"]
        )
        os.truncate(store / "label/c/0/0", 9)
        self.refuse(COMMAND, "convert", store, "o.zarr", saying=["label", "c/0/0"], ranks=2)
        shutil.rmtree(store / "label")
        self.refuse(COMMAND, "convert", store, "o.zarr", saying=["label", "folder is missing"])
        (store / "code/zarr.json").write_text("{")
        self.refuse(COMMAND, "convert", store, "o.zarr", saying=["code", "damaged JSON"])
        np.savez(self.folder / "in.npz", a=[1], words=["flipped"])
        content = bytearray((self.folder / "in.npz").read_bytes())
        content[content.index("flipped".encode("utf-32-le"))] ^= 1
        (self.folder / "in.npz").write_bytes(content)
        self.refuse(COMMAND, "convert", "in.npz", "o.zarr", saying=["words", "CRC"])
        self.assertFalse((self.folder / "o.zarr").exists())

    def test_the_only_variable_needs_no_member_beside_its_coordinates_and_texts(self):
        output = self.succeed(COMMAND, "convert", self.samples / "v2.zip", "u.npy")
        self.assertEqual(
            re.findall(r'left out "(\w+)"', output), ["code", "label", "station", "title"]
        )
        np.testing.assert_array_equal(np.load(self.folder / "u.npy"), np.arange(12).reshape(4, 3))
        np.savez(self.folder / "in.npz", records=np.zeros(2, "i2,f4"))
        self.refuse(COMMAND, "convert", "in.npz", "o.zarr", saying=["records", "no dtype"])
