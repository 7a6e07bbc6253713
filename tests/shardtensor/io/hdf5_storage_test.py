"""Compares HDF5's filters, links and virtual datasets with what h5py reads."""

import os

import numpy as np

from tests.shardtensor.io import hdf5_samples_tools
from tests.support.programs import COMMAND, IO

OUTSIDE = "lies outside the folder"


class Hdf5StorageTest(hdf5_samples_tools.SamplesTest):
    script = os.path.abspath("tests/shardtensor/io/hdf5_storage_tools.py")

    def redirections(self):
        """These variables would make HDF5 look for linked files in another folder."""
        return dict.fromkeys(["HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX"], str(self.samples / "data2"))

    def refuse_member(self, file, member, cause):
        words = [COMMAND, "convert", self.samples / file, "o.npy", f"--member={member}"]
        self.refuse(*words, saying=[member, cause], env=self.redirections())

    def test_load_gives_the_values_of_h5py_whatever_the_environment_says(self):
        self.check_loads(1)
        self.check_loads(3, self.redirections())

    def test_a_reader_takes_samples_from_the_sources_of_a_virtual_dataset(self):
        self.check_stack("data/stack.h5", [np.arange(14), np.arange(40, 54)])

    def test_scales_name_dimensions_and_odd_members_do_not_stop_convert(self):
        self.assertIn("dimensions: time", self.listing("odd.h5")["u"][0])
        output = self.succeed(COMMAND, "convert", self.samples / "odd.h5", "o.zarr")
        self.assertIn('left out "wide", which has more than 16 dimensions', output)
        script = "import xarray; print(*sorted(xarray.open_zarr('o.zarr', consolidated=False)))"
        names = self.succeed(hdf5_samples_tools.PYTHON, "-I", "-c", script)
        self.assertEqual(names.split(), ["%7Aarr.json", "bits", "u", "worded"])

    def test_texts_lose_their_blanks_only_where_those_are_padding(self):
        self.succeed(COMMAND, "convert", self.samples / "padded.h5", "o.zarr")
        script = """import sys, h5py, zarr
for name, stored in h5py.File(sys.argv[1]).items():
    copy = zarr.open_array("o.zarr/" + name)
    assert list(copy[:]) == list(stored.asstr()[:]), (name, copy[:])
    assert copy.attrs["place"] == stored.attrs["place"].decode(), (name, copy.attrs["place"])
    print(copy[1], end="|")
"""
        words = [hdf5_samples_tools.PYTHON, "-I", "-c", script, self.samples / "padded.h5"]
        self.assertEqual(self.succeed(*words), "La Paz  |La Paz|")

    def test_a_damaged_chunk_is_an_error(self):
        for name in ("lzf", "blosc", "zstd"):
            self.refuse_member("bad_chunks.h5", f"{name}_bomb", "expands beyond")
            self.refuse_member("bad_chunks.h5", f"{name}_cut", "chunk at [0:500]")
        self.refuse_member("bad_chunks.h5", "flipped", "checksum")
        self.refuse_member("bad_chunks.h5", "unknown", "filter 32008")

    def test_inspect_tells_why_a_link_or_a_source_is_refused(self):
        listing = self.listing("data/bad.h5", self.redirections())
        causes = dict.fromkeys(["parent", "absolute", "symbolic", "folder"], OUTSIDE)
        causes |= {"detour": "is missing", "missing": "is missing", "pipe": "not a regular file"}
        for name, cause in causes.items():
            self.assertIn(cause, listing[f"link_{name}"][0])
            self.assertIn(cause, listing[f"virtual_{name}"][0])
        for name, cause in {
            "second_step": OUTSIDE,
            "dangling": '"y" in "a.h5", which is missing',
            "soft_loop": "makes a loop",
            "link_loop": "makes a loop",
            "endless": "unlimited length",
        }.items():
            self.assertIn(cause, listing[name][0])
        self.refuse(COMMAND, "inspect", self.samples / "data/round.h5", saying=["makes a loop"])

    def test_a_source_that_is_not_as_it_was_mapped_is_an_error(self):
        for member, cause in {
            "virtual_loop": "makes a loop",
            "through_link": OUTSIDE,
            "shrunk": "not the one that was mapped",
            "narrowed": "int8 may not hold",
        }.items():
            self.refuse_member("data/bad.h5", member, cause)
        (self.folder / "list").write_text(f"{self.samples}/data/bad.h5\tno_dataset\to.npy\n")
        self.refuse(IO, "copy", "list", saying=['"y" in "a.h5", which is missing'], ranks=3)
