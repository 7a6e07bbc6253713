"""Runs under xarray: writes NetCDF samples and what it reads from them, or compares with Zarr.

With no arguments, it writes the samples, their values as N.npy, and their listing as expected.json.
Otherwise the arguments are pairs of a NetCDF file and its Zarr copy.
"""

import json
import sys
import warnings
from pathlib import Path

import h5netcdf
import h5py
import netCDF4
import numpy as np
import xarray as xr

FORMATS = {
    "classic": "NETCDF3_CLASSIC",
    "offset": "NETCDF3_64BIT_OFFSET",
    "cdf5": "NETCDF3_64BIT_DATA",
    "four": "NETCDF4",
    "strict": "NETCDF4_CLASSIC",
}
PLAIN = {"decode_times": False, "decode_timedelta": False}
RANDOM = np.random.default_rng(0)


def add(group, name, code, dimensions, values, attributes=None, **options):
    variable = group.createVariable(name, code, dimensions, **options)
    variable.set_auto_maskandscale(False)
    variable.setncatts(attributes or {})
    if values is not None:
        variable[tuple(slice(length) for length in np.shape(values))] = values


def characters(*texts):
    return np.array([text.encode() for text in texts], "S6").view("S1").reshape(-1, 6)


def write_with_netcdf4(path, form):
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.setncatts({"title": 'é "<a>"', "empty": "", "levels": np.int16([1, -2]), "step": 0.5})
        for name, length in {"time": None, "y": 5, "x": 7, "station": 3, "letters": 6}.items():
            file.createDimension(name, length)
        numbers = RANDOM.integers(0, 100, (4, 5, 7))
        add(file, "time", "f8", ["time"], [0, 6, 12, 18], {"units": "hours since 2000-01-01"})
        add(file, "x", "f4", ["x"], np.arange(7) / 4, {"gain": np.float32(0.1)})
        add(file, "scalar", "i4", [], -7)
        wide = ["u1", "u2", "u4", "i8", "u8"] if form in ("NETCDF3_64BIT_DATA", "NETCDF4") else []
        for code in ["i1", "i2", *wide]:
            values = np.frombuffer(RANDOM.bytes(140 * int(code[1])), code).reshape(4, 5, 7)
            add(file, code, code, ["time", "y", "x"], values, {"most": np.iinfo(code).max})
        packing = {"scale_factor": np.float32(0.01), "add_offset": np.float32(280)}
        add(file, "packed", "i2", ["time", "y", "x"], numbers % 9, packing, fill_value=3)
        add(file, "short", "f4", ["time", "x"], numbers[:2, 0], fill_value=-1)
        add(file, "worded", "i2", ["x"], np.arange(7) - 3, {"missing_value": "-1s"})
        add(file, "unwritten", "i4", ["time"], None)
        add(file, "station", "S1", ["station", "letters"], characters("Köln", "", "abcdef"))
        add(file, "label", "S1", ["time", "letters"], characters("a", "bc"), {"_Encoding": "utf-8"})
        add(file, "flag", "S1", ["y"], np.array(list("abcde"), "S1"))
        if form == "NETCDF4":
            add_netcdf4_features(file, numbers)


def add_netcdf4_features(file, numbers):
    file.setncattr_string("names", ["a", "b"])
    file.setncattr("none", np.zeros(0))
    add(file, "y", "i4", ["y", "x"], numbers[0])
    add(file, "note", str, ["time"], np.array(["één", "", "x" * 300], object), {"kind": "text"})
    add(file, "remark", str, ["station"], np.array(["a", "NA", "c"], object), fill_value="NA")
    kind = file.createEnumType("u1", "kind", {"land": 0, "sea": 1})
    add(file, "surface", kind, ["y", "x"], numbers[0] % 2)
    squeezed = {"compression": "zlib", "fletcher32": True, "chunksizes": (3, 2, 5)}
    add(file, "summed", ">f8", ["time", "y", "x"], numbers[:3], endian="big", **squeezed)
    add(file, "rounded", "f4", ["x"], numbers[0, 0] / 7, least_significant_digit=1)
    group = file.createGroup("inner")
    group.setncattr("depth", 1)
    group.createDimension("row", None)
    group.createDimension("member", 2)
    # This variable has the name of a dimension that is not its first.
    add(group, "member", "i2", ["x"], numbers[0, 0])
    add(group, "loose", "f4", ["row"], [1, 2], fill_value=False)
    add(group.createGroup("deep"), "longest", "f4", ["row", "x"], numbers[0])


def write_with_xarray():
    data = xr.Dataset(
        {
            "t": (("time", "x"), np.where(RANDOM.random((3, 4)) < 0.3, np.nan, 280.25)),
            "mask": ("x", [True, False, True, True]),
        },
        {
            "time": np.array(["2000-01-01", "2000-01-02", "2000-01-04"], "M8[ns]"),
            "name": ("x", ["a", "bé", "", "d"]),
            "height": 2.0,
        },
    )
    encoding = {"t": {"dtype": "i2", "_FillValue": -32767, "scale_factor": 0.25}}
    options = {"encoding": encoding, "unlimited_dims": ["time"]}
    data.to_netcdf("xarray3.nc", format="NETCDF3_64BIT", engine="netcdf4", **options)
    data.to_netcdf("xarray4.nc", engine="h5netcdf", **options)
    return ["xarray3.nc", "xarray4.nc"]


def write_special_cases():
    # With one record variable, records are not padded.
    stack = np.arange(4 * 9, dtype="i2").reshape(4, 9)
    for name, form in [("stack3.nc", "NETCDF3_CLASSIC"), ("stack4.nc", "NETCDF4")]:
        with netCDF4.Dataset(name, "w", format=form) as file:
            file.createDimension("sample", None)
            file.createDimension("point", 9)
            add(file, "x", "i2", ["sample", "point"], stack)
    with netCDF4.Dataset("no_records.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        add(file, "t", "f4", ["time"], None)
    # Before release 4.4.1, libnetcdf did not mark its files.
    write_with_netcdf4("unmarked.nc", "NETCDF4")
    with h5py.File("unmarked.nc", "r+") as file:
        del file.attrs["_NCProperties"]
    with netCDF4.Dataset("unmarked_groups.nc", "w") as file:
        group = file.createGroup("inner")
        group.createDimension("x", 3)
        add(group, "u", "f4", ["x"], [1, 2, 3])
    with h5py.File("unmarked_groups.nc", "r+") as file:
        del file.attrs["_NCProperties"]
    with h5netcdf.File("long_texts.nc", "w") as file:
        file.dimensions = {"n": 17}
        file.create_variable("long", ["n"], h5py.string_dtype())[:] = ["x" * 2**20] * 17
    with h5py.File("many_texts.nc", "w") as file:
        file.create_dataset("many", (2**40,), "S4", chunks=(16,))
    return ["stack3.nc", "stack4.nc", "no_records.nc", "unmarked.nc", "unmarked_groups.nc"]


def write_ragged():
    with netCDF4.Dataset("ragged.nc", "w") as file:
        file.createDimension("row", None)
        file.createDimension("column", None)
        for name, shape in {"wide": (2, 5), "tall": (4, 3)}.items():
            add(file, name, "i2", ["row", "column"], RANDOM.integers(0, 9, shape), fill_value=-1)


def describe(path, listed, engine="netcdf4"):
    """Adds each group and variable of a file to `listed`, and saves the values of its numbers."""
    stored = xr.open_groups(path, engine=engine, mask_and_scale=False, decode_coords=False, **PLAIN)
    for place, data in xr.open_groups(path, engine=engine, **PLAIN).items():
        listed.append({"file": path, "name": place[1:], "attributes": stored[place].attrs})
        for name, variable in stored[place].variables.items():
            entry = {"file": path, "name": f"{place}/{name}".lstrip("/")}
            if variable.dtype.kind in "biuf":
                is_bool = variable.dtype.kind == "b"
                entry["attributes"] = variable.attrs | ({"dtype": "bool"} if is_bool else {})
                entry["type"] = (
                    f"{'int8' if is_bool else variable.dtype.name} {list(variable.shape)}"
                )
                entry["dimensions"] = ", ".join(variable.dims)
                entry["values"] = f"{len(listed)}.npy"
                values = data[name].values
                np.save(entry["values"], values.astype(values.dtype.name))
            listed.append(entry)


def write_samples():
    paths = [f"{name}.nc" for name in FORMATS]
    for path, form in zip(paths, FORMATS.values(), strict=True):
        write_with_netcdf4(path, form)
    listed = []
    for path in paths + write_with_xarray() + write_special_cases():
        describe(path, listed)
    write_ragged()
    # libnetcdf 4.10 misplaces the elements of a variable that is short along a later dimension.
    describe("ragged.nc", listed, engine="h5netcdf")
    text = json.dumps(listed, default=lambda value: value.tolist())
    Path("expected.json").write_text(text.replace("NaN", '"NaN"'))


def comparable(data):
    """Returns a data set with all its texts of one type, since Zarr gets bytes as strings."""
    for name, variable in dict(data.variables).items():
        if variable.dtype.kind in "SUOT":
            texts = [
                one.decode() if isinstance(one, bytes) else one for one in variable.values.flat
            ]
            values = np.array(texts, object).reshape(variable.shape)
            data[name] = xr.Variable(variable.dims, values, variable.attrs)
    return data


def compare(source, copy):
    expected, found = xr.open_groups(source, engine="netcdf4"), xr.open_groups(copy, engine="zarr")
    assert sorted(expected) == sorted(found), (source, list(found))
    for place, data in expected.items():
        # JSON has no float32, so Zarr's copy is unpacked in float64.
        if "packed" in data:
            xr.testing.assert_allclose(found[place]["packed"], data["packed"], rtol=2e-7)
        both = [one.drop_vars("packed", errors="ignore") for one in (found[place], data)]
        xr.testing.assert_identical(*map(comparable, both))
        for name, variable in both[1].variables.items():
            assert both[0][name].dtype.name == variable.dtype.name, (source, place, name)


warnings.simplefilter("ignore")
if len(sys.argv) == 1:
    write_samples()
for source, copy in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    compare(source, copy)
