"""Runs under zarr-python and h5py: writes samples with them, or turns Zarr into .npy or JSON."""

import json
import os
import sys
import zlib

import h5py
import numpy as np
import zarr


def write_samples():
    values = np.arange(5 * 6 * 7).reshape(5, 6, 7) - 100
    with h5py.File("in.h5", "w", userblock_size=512) as file:
        file.attrs.update(title="é", grid=np.eye(2), flag=True, fixed=np.bytes_("ab"), n=2**63)
        for code in ("?", "i1", ">u2", "i8", "f2", ">f4", "f8", "c8", ">c16"):
            file.create_dataset(
                f"g/{code}",
                data=values.astype(code),
                chunks=(2, 4, 3),
                compression="gzip",
                shuffle=len(code) > 2,
            )
        file["g/scalar"] = 2.5
        file["g/scalar"].attrs["unit"] = "K"
    with h5py.File("pairs.h5", "w") as file:
        for fields in ("radius intensity", "rate index", "real imag", "Re Im", "i r", "r i j"):
            names = fields.split()
            file[fields] = np.arange(3.0 * len(names)).view([(name, "f8") for name in names])
    with h5py.File("summed.h5", "w") as file:
        file.create_dataset("x", data=np.arange(500, 600), chunks=(100,), fletcher32=True)
    stack = np.arange(40, dtype="i2").reshape(4, 10)
    os.mkdir("each")
    for name, x in [("stack", stack), *((f"each/{index}", row) for index, row in enumerate(stack))]:
        np.savez_compressed(f"{name}.npz", x=x)
        zarr.save_group(f"{name}.zarr", x=x, zarr_format=2)
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"] = x
    with h5py.File("odd.h5", "w") as file:
        file["text"] = "words"
        file.create_dataset("sparse", (4,), "i2", chunks=(2,), compression="gzip", fillvalue=7)[
            0
        ] = 1
        for name, length in [("short", 16), ("bomb", 9999)]:
            made = file.create_dataset(name, (64,), "f8", chunks=(64,), compression="gzip")
            made.id.write_direct_chunk((0,), zlib.compress(bytes(length)))
        file.create_dataset("raw", (4,), "u1", external=[("in.h5", 0, 4)])
    named = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    zarr.create_array(
        "v2.zarr", shape=(2, 3), dtype="f4", fill_value=np.nan, zarr_format=2, attributes=named
    )
    zarr.create_array(
        "v3.zarr", shape=(2, 3), dtype="i2", fill_value=-9, dimension_names=[None, "é"]
    )
    inner = zarr.codecs.ShardingCodec(chunk_shape=(1, 2, 2), index_location="start")
    codecs = [
        zarr.codecs.TransposeCodec(order=(2, 0, 1)),
        zarr.codecs.ShardingCodec(chunk_shape=(2, 2, 4), codecs=[inner]),
        zarr.codecs.GzipCodec(),
    ]
    zarr.create((5, 6, 7), store="nested.zarr", chunk_shape=(4, 4, 4), dtype="i2", codecs=codecs)[
        :
    ] = values


def describe(node):
    facts = {"name": node.path, "attributes": dict(node.attrs)}
    if isinstance(node, zarr.Array):
        np.save(f"{len(found)}.npy", node[...])
        facts.update(fill=str(node.fill_value), dimensions=node.metadata.dimension_names)
    found.append(facts)
    if isinstance(node, zarr.Group):
        for _, member in sorted(node.members()):
            describe(member)


if len(sys.argv) == 1:
    write_samples()
else:
    found = []
    for path in sys.argv[1:]:
        describe(zarr.open(path, mode="r"))
    print(json.dumps(found))
