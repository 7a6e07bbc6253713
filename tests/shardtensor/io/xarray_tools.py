"""Runs under xarray: writes encoded samples and what it decodes from them, or compares stores."""

import base64
import json
import os
import struct
import sys
import warnings

import h5netcdf
import numpy as np
import xarray as xr
import zarr

f4, f8 = np.float32, np.float64
PACKED = {"scale_factor": 0.01, "add_offset": 280.0}
NARROW = {"scale_factor": f4(0.01), "add_offset": f4(280.3)}
# Each encoding has a stored dtype, a _FillValue and other attributes.
ENCODINGS = {
    "packed": ("i2", -32767, PACKED),
    "packed_narrow": ("i2", -32767, NARROW),
    "packed_narrow_int32": ("i4", -2147483647, NARROW),
    "packed_mixed": ("i2", None, {"scale_factor": f4(0.01), "add_offset": f8(1)}),
    "packed_float": ("f8", None, NARROW),
    "scaled": ("u1", 255, {"scale_factor": f4(0.3)}),
    "scaled_int64": ("i8", None, {"scale_factor": 1e-3}),
    "shifted": ("i1", None, {"add_offset": f4(0.1)}),
    "shifted_by_integer": ("i2", 0, {"add_offset": np.int16(30000)}),
    "masked_int8": ("i1", -127, {}),
    "masked_int32": (">i4", -1, {}),
    "masked_int64": ("i8", -9223372036854775806, {}),
    "masked_float": ("f4", 9.96921e36, {}),
    "masked_double": ("f8", -999.9, {"units": "K"}),
    "masked_by_nan": ("f4", np.nan, {}),
    "missing": ("f4", None, {"missing_value": f4(1e20)}),
    "missing_several": ("i2", 7, {"missing_value": np.array([-1, -2], "i2")}),
    "missing_nan": ("i2", None, {"missing_value": np.nan}),
    "missing_or_nan": ("f8", None, {"missing_value": np.array([np.nan, -1])}),
    "missing_infinite": ("f4", None, {"missing_value": f4(np.inf)}),
    "missing_or_infinite": ("f4", 9.96921e36, {"missing_value": np.array([-1, -np.inf], "f4")}),
    "unsigned": ("i8", None, {"_Unsigned": "true"}),
    "unsigned_masked": ("i1", -1, {"_Unsigned": "true"}),
    "unsigned_packed": ("i2", -2, {"_Unsigned": "true", **NARROW}),
    "signed": ("u1", None, {"_Unsigned": "false"}),
    "signed_masked": ("u2", 9, {"_Unsigned": "false"}),
    "plain": ("i2", None, {}),
}


def stored_values(random, code, fill, attributes):
    dtype = np.dtype(code)
    if dtype.kind == "f":
        values = random.normal(0, 100, (5, 7)).astype(dtype)
    else:
        values = np.frombuffer(random.bytes(35 * dtype.itemsize), dtype).reshape(5, 7).copy()
    marks = [fill, *np.ravel(attributes.get("missing_value", []))]
    for index, mark in enumerate(one for one in marks if one is not None and one == one):
        values.flat[index::6] = mark
    return values


def add_to_zarr(group, name, values, fill, attributes):
    attributes = {key: np.asarray(value).tolist() for key, value in attributes.items()}
    if group.metadata.zarr_format == 2:
        options = {
            "fill_value": fill,
            "attributes": {**attributes, "_ARRAY_DIMENSIONS": ["y", "x"]},
        }
    else:
        if fill is not None and values.dtype.kind == "f":
            fill = base64.b64encode(struct.pack("<d", values.dtype.type(fill))).decode()
        marked = attributes if fill is None else {**attributes, "_FillValue": fill}
        options = {"attributes": marked, "dimension_names": ["y", "x"]}
    group.create_array(name, data=values, chunks=(2, 4), **options)


def write_samples():
    random = np.random.default_rng(0)
    groups = [zarr.create_group(f"v{version}.zarr", zarr_format=version) for version in (2, 3)]
    with h5netcdf.File("in.nc", "w") as file:
        file.dimensions = {"y": 5, "x": 7}
        for name, (code, fill, attributes) in ENCODINGS.items():
            values = stored_values(random, code, fill, attributes)
            np.save(f"raw-{name}.npy", values)
            variable = file.create_variable(name, ("y", "x"), data=values, fillvalue=fill)
            variable.attrs.update(attributes)
            for group in groups:
                add_to_zarr(group, name, values, fill, attributes)
    one = xr.Dataset({"t": ("x", [280.5, np.nan, 290.25])})
    encoding = {"t": {"dtype": "i2", "_FillValue": -32767, **PACKED}}
    one.to_zarr("one.zarr", zarr_format=2, encoding=encoding)
    one.to_netcdf("one.nc", engine="h5netcdf", encoding=encoding)
    for source in ("in.nc", "v2.zarr", "v3.zarr"):
        for name, variable in open_dataset(source).items():
            np.save(f"{source}-{name}.npy", variable.values)
    print(json.dumps(list(ENCODINGS)))


def open_dataset(path):
    return xr.open_dataset(path, engine="zarr" if os.path.isdir(path) else "h5netcdf")


def compare(source, converted):
    expected, found = open_dataset(source), open_dataset(converted)
    xr.testing.assert_identical(found, expected)
    for name, dtype in expected.dtypes.items():
        assert found[name].dtype == dtype, (source, name, found[name].dtype, dtype)


warnings.simplefilter("ignore")
if len(sys.argv) == 1:
    write_samples()
else:
    for source, converted in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        compare(source, converted)
