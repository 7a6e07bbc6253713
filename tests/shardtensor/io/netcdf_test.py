"""Compares what is read from NetCDF files with what xarray reads."""

import json
import os
import select
import shutil
import socket

import numpy as np

from tests.shardtensor.io import hdf5_samples_tools
from tests.support.programs import COMMAND, IO

STACK = np.arange(4 * 9).reshape(4, 9)


class NetcdfTest(hdf5_samples_tools.SamplesTest):
    script = os.path.abspath("tests/shardtensor/io/netcdf_tools.py")

    def test_load_gives_the_values_and_dtypes_of_xarray(self):
        for ranks in (1, 3):
            self.check_loads(ranks)

    def test_inspect_lists_the_variables_and_attributes_of_xarray(self):
        for file in {entry["file"] for entry in self.expected}:
            entries = {entry["name"]: entry for entry in self.expected if entry["file"] == file}
            listing = self.listing(file)
            self.assertCountEqual(listing, entries, file)
            for name, (line, attributes) in listing.items():
                if "attributes" in entries[name]:
                    self.assertIn(entries[name].get("type", "group (NetCDF"), line, (file, name))
                    dimensions = line.partition("dimensions: ")[2].strip()
                    self.assertEqual(dimensions, entries[name].get("dimensions", ""), (file, name))
                    self.assertEqual(attributes, entries[name]["attributes"], (file, name))

    def test_convert_gives_zarr_that_xarray_opens_as_the_same_data_set(self):
        paths = []
        for name, ranks in {"classic": 0, "cdf5": 3, "four": 3, "xarray3": 0, "xarray4": 0}.items():
            paths += [self.samples / f"{name}.nc", f"{name}.zarr"]
            self.succeed(COMMAND, "convert", *paths[-2:], ranks=ranks)
        self.succeed(hdf5_samples_tools.PYTHON, "-I", self.script, *paths)

    def test_chunks_apply_to_the_variables_that_have_so_many_dimensions(self):
        words = [COMMAND, "convert", self.samples / "classic.nc", "o.zarr"]
        self.refuse(*words, "--chunks=1x1x1x1", saying=["chunks [1, 1, 1, 1]"])
        self.refuse(*words, "--member=i1", "--member", "i2", saying=["2 of --member"])
        self.succeed(*words, "--chunks=1x2x3")
        for name, chunks in {"i1": [1, 2, 3], "time": [4]}.items():
            metadata = json.loads((self.folder / "o.zarr" / name / "zarr.json").read_text())
            self.assertEqual(metadata["chunk_grid"]["configuration"]["chunk_shape"], chunks)

    def test_a_reader_takes_records_as_samples(self):
        for file in ("stack3.nc", "stack4.nc"):
            self.check_stack(file, STACK)

    def test_texts_past_the_limit_are_not_converted(self):
        for file in ("long_texts.nc", "many_texts.nc"):
            result = self.launch(COMMAND, "convert", self.samples / file, f"{file}.zarr")
            self.assertIn("beyond the limits", result.stdout + result.stderr)

    def test_a_file_that_lacks_its_last_element_is_refused(self):
        (self.folder / "list").write_text("cut.nc\tx\to.npy\n")
        for file, ranks in {"stack3.nc": 3, "offset.nc": 0, "cdf5.nc": 0, "stack4.nc": 0}.items():
            # Up to three bytes at the end are padding.
            (self.folder / "cut.nc").write_bytes((self.samples / file).read_bytes()[:-4])
            self.refuse(IO, "copy", "list", saying=["cut.nc", "truncated"], ranks=ranks)

    def test_a_path_that_looks_like_a_url_is_a_local_file(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            url = f"http://127.0.0.1:{server.getsockname()[1]}"
            paths = [f"{url}/a.nc", f"{url}/a.nc#mode=bytes", f"[log]{url}/a.nc", "c:\\a b.nc"]
            for path in paths:
                (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.samples / "stack3.nc", self.folder / path)
            lines = [f"{path}\tx\t{index}.npy\n" for index, path in enumerate(paths)]
            (self.folder / "list").write_text("".join(lines))
            self.succeed(IO, "copy", "list")
            self.assertEqual(select.select([server], [], [], 0)[0], [])
        for index in range(len(paths)):
            np.testing.assert_array_equal(np.load(self.folder / f"{index}.npy"), STACK)
