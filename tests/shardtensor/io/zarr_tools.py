"""Runs under xarray and zarr-python: writes stores with them, or checks what convert wrote."""

import json
import os
import shutil
import sys
import warnings
import zipfile

import numcodecs as v2
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import numcodecs as v3

SCALED = {"offset": 280, "scale": 12.7}
# Each case has a dtype, and the names and settings of its filters and of its codecs of bytes.
CODINGS = {
    "delta": ("i4", [("Delta", {"dtype": "<i4"})], [("Zlib", {})]),
    "delta_wraps": ("u1", [("Delta", {"dtype": "u1"})], []),
    "delta_narrow": ("i8", [("Delta", {"dtype": "i8", "astype": "i2"})], [("LZ4", {})]),
    "delta_half": ("f2", [("Delta", {"dtype": "f2"})], []),
    "delta_float": ("f4", [("Delta", {"dtype": "float32"})], [("Blosc", {})]),
    "delta_mixed": ("f8", [("Delta", {"dtype": "f8", "astype": "f4"})], []),
    "bitround": ("f4", [("BitRound", {"keepbits": 5})], [("Zstd", {})]),
    "quantize": ("f8", [("Quantize", {"digits": 1, "dtype": "f8"})], [("BZ2", {})]),
    "scaled": ("f4", [("FixedScaleOffset", {**SCALED, "dtype": "f4", "astype": "i2"})], []),
    "scaled_float": ("f4", [("FixedScaleOffset", {**SCALED, "dtype": "f4"})], []),
    "scaled_integer": ("i4", [("FixedScaleOffset", {**SCALED, "dtype": "i4"})], []),
    "astype": ("f8", [("AsType", {"encode_dtype": "f2", "decode_dtype": "f8"})], []),
    "astype_wide": ("i2", [("AsType", {"encode_dtype": "f8", "decode_dtype": "i2"})], []),
    "packbits": ("?", [("PackBits", {})], [("GZip", {})]),
    "shuffle": ("f8", [], [("Shuffle", {"elementsize": 8}), ("LZ4", {})]),
    "chain": (
        "f8",
        [
            ("FixedScaleOffset", {**SCALED, "dtype": "f8", "astype": "i4"}),
            ("Delta", {"dtype": "i4", "astype": "i2"}),
        ],
        [("Shuffle", {"elementsize": 2}), ("BZ2", {}), ("CRC32", {})],
    ),
    "crc32": ("f8", [], [("CRC32", {})]),
    "crc32_end": ("f8", [], [("CRC32", {"location": "end"})]),
    "crc32c": ("f8", [], [("CRC32C", {"location": "start"})]),
    "adler32": ("f8", [], [("Adler32", {})]),
    "fletcher32": ("u1", [], [("Fletcher32", {})]),
}
ONLY_V2 = {
    "quantize_narrow": ("f8", [("Quantize", {"digits": 1, "dtype": "f8", "astype": "f4"})], []),
    "big_endian": (">i4", [("Delta", {"dtype": ">i4", "astype": ">i2"})], [("Zlib", {})]),
}
WORDS = np.array([["Zürich", "", '"a"\n'], ["東京", "x", "😀"]])


def made(module, codecs):
    return [getattr(module, name)(**settings) for name, settings in codecs]


def write_codings():
    """Returns each array's path and member, after saving the values that zarr-python reads."""
    random = np.random.default_rng(0)
    groups = {version: zarr.create_group(f"c{version}", zarr_format=version) for version in (2, 3)}

    def add(version, name, dtype, shape=(7, 11), chunks=(3, 5), **options):
        values = random.uniform(-100, 355, shape)
        values = values > 99 if dtype == "?" else values.astype(dtype)
        array = groups[version].create_array(
            name, shape=shape, dtype=dtype, chunks=chunks, **options
        )
        # The first chunks are never written.
        array[3:] = values[3:]

    for name, (dtype, filters, codecs) in {**CODINGS, **ONLY_V2}.items():
        all_v2 = made(v2, filters + codecs[:-1]) or None
        add(2, name, dtype, filters=all_v2, compressors=made(v2, codecs[-1:]) or None)
        if name in CODINGS:
            add(3, name, dtype, filters=made(v3, filters), compressors=made(v3, codecs))
    delta = {"dtype": "i4", "astype": "i2"}
    add(2, "fortran", "i4", filters=[v2.Delta(**delta)], order="F")
    add(2, "long", "f4", (9000,), (9000,), filters=[v2.Delta("f4")])
    add(3, "sharded", "i4", filters=[v3.Delta(**delta)], shards=(6, 10))
    add(
        3, "transposed", "i4", filters=[zarr.codecs.TransposeCodec(order=(1, 0)), v3.Delta(**delta)]
    )
    big = zarr.codecs.BytesCodec(endian="big")
    add(3, "big_endian", "i4", filters=[v3.Delta(**delta)], serializer=big)
    cases = []
    for version, group in groups.items():
        for name, array in group.arrays():
            np.save(f"c{version}-{name}.npy", array[...])
            cases.append([f"c{version}", name])
    return cases


def data_set():
    return xr.Dataset(
        {
            "u": (("time", "station"), np.arange(12.0).reshape(4, 3), {"units": "K"}),
            "label": (("side", "station"), WORDS.astype(object), {"about": "é"}),
            "code": ("station", np.array([b"ab", b"", "é".encode()])),
            "title": ((), "run 1"),
        },
        {
            "station": WORDS[0],
            "time": np.arange("2020-01", "2020-05", dtype="M8[M]").astype("M8[s]"),
        },
        {"source": "test"},
    )


def write_stores():
    """Returns the paths of stores that all hold `data_set`."""
    paths = []
    for version in (2, 3):
        name = f"v{version}"
        encoding = {"u": {"chunks": (3, 2)}, "label": {"chunks": (1, 2)}}
        data_set().to_zarr(f"{name}.zarr", zarr_format=version, encoding=encoding)
        with zarr.storage.ZipStore(f"{name}.zip", mode="w") as store:
            data_set().to_zarr(store, zarr_format=version)
        shutil.make_archive(f"{name}-deflated", "zip", ".", f"{name}.zarr")
        shutil.copytree(f"{name}.zarr", f"{name}-consolidated.zarr")
        for folder, _, files in list(os.walk(f"{name}-consolidated.zarr"))[1:]:
            for file in {"zarr.json", ".zarray", ".zattrs"} & set(files):
                os.remove(f"{folder}/{file}")
        paths += [
            f"{name}{end}" for end in (".zarr", ".zip", "-deflated.zip", "-consolidated.zarr")
        ]
    with zarr.storage.ZipStore("twice.zip", mode="w") as store:
        array = zarr.create_array(store, data=np.zeros(6) - 1, compressors=None)
        array[:] = np.arange(6.0)
    assert zipfile.ZipFile("twice.zip").namelist().count("c/0") == 2
    return paths


def write_odd_members():
    for version in (2, 3):
        group = zarr.create_group(f"odd{version}.zarr", zarr_format=version)
        group.create_array("a", data=np.arange(3))
        group.create_array("dim_1", data=np.array(1.5))
        group.create_array("g/b", data=np.ones((2, 3)))
        group.create_array("records", data=np.zeros(2, "i2,f4"))
        group.create_array("days", data=np.zeros(2, "M8[D]"))
        group.create_array("binary", data=np.array([b"\xff\xfe"]))
        group.create_array("many", shape=(2**40,), dtype=str)
        group.create_array("long", data=np.array(["x" * 2**24] * 2, "T"))
        layout = {"order": "F"} if version == 2 else {"shards": (2, 4)}
        for name, dtype in [("fixed", ">U6"), ("variable", "T")]:
            texts = group.create_array(
                name, shape=(4, 3), chunks=(2, 2), dtype=dtype, fill_value="none", **layout
            )
            texts[:2] = WORDS.astype(dtype)
        group["variable"].attrs.update({"_FillValue": "none", "_Encoding": "utf-8"})
    np.savez_compressed(
        "odd.npz",
        a=np.arange(3),
        dim_1=1.5,
        **{"g/b": np.ones((2, 3)), "c\\d": 7},
        records=np.zeros(2, "i2,f4"),
        days=np.zeros(2, "M8[D]"),
        binary=np.array([b"\xff\xfe"]),
        objects=np.array([{}]),
        fixed=np.asfortranarray(np.vstack([WORDS, np.full((2, 3), "none")]).astype(">U6")),
        code=np.array([b"ab", b""]),
        empty=np.zeros((0, 2), "U1"),
    )


def check_stores(paths):
    expected = data_set()
    expected["code"] = ("station", ["ab", "", "é"])
    for path in paths:
        found = xr.open_zarr(path).load()
        for name in ("label", "code", "title", "station"):
            assert found[name].values.tolist() == expected[name].values.tolist(), (path, name)
            assert found[name].dims == expected[name].dims, (path, name)
            assert found[name].attrs == expected[name].attrs, (path, name)
        xr.testing.assert_identical(found.u.drop_vars("station"), expected.u.drop_vars("station"))
        assert found.attrs == expected.attrs, path


def describe(path):
    """Returns the dimensions and the values of all variables, as xarray gives them."""
    xr.open_zarr(path)
    return {
        f"{node.path}/{name}".lstrip("/"): [variable.dims, variable.values.tolist()]
        for node in xr.open_datatree(path, engine="zarr").subtree
        for name, variable in node.variables.items()
    }


warnings.simplefilter("ignore")
if sys.argv[1] == "write":
    write_odd_members()
    print(json.dumps({"codings": write_codings(), "stores": write_stores()}))
elif sys.argv[1] == "check":
    check_stores(sys.argv[2:])
else:
    print(json.dumps({path: describe(path) for path in sys.argv[2:]}))
