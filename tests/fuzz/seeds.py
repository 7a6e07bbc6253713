"""seeds.py WORK DATA: puts first inputs in each WORK/PARSER/corpus that exists."""

import struct
import sys
from pathlib import Path

work, data = map(Path, sys.argv[1:])
seeds = {
    "attribute": [
        b'{"a": [[1, 2.5], [NaN, true]], "b": 18446744073709551615}',
        b'{"scale_factor": [0.5], "add_offset": 1, "_Unsigned": "true", "missing_value": [1, NaN]}',
        b'{"_FillValue": "AAAAAAAA+H8="}',
    ],
    "memmaps": [b'{"x": {"dtype": "torch.float32", "shape": [2, 3]}, "g": {"type": "TensorDict"}}'],
    "csv": [
        b'Title;;\ndate;a;b\n2020-01-02;1,5;"2.000,5"\n2020-01-01;NA;3\nTotal;1;2\n',
        b"sep=,\n,0,1\n0,1e3,-\n",
        b"day,time,a\n12/31/2024,1:00 PM,1\n30 Dec 24,10:00:01.5,2\n",
    ],
    # This classic file has a dimension "x" of length 2, and a variable "v" of ints along it.
    "netcdf": [
        struct.pack(
            ">4s4I4s6I4s7I2i",
            b"CDF\1",
            0,
            10,
            1,
            1,
            b"x",
            2,
            0,
            0,
            11,
            1,
            1,
            b"v",
            1,
            0,
            0,
            0,
            4,
            8,
            80,
            5,
            6,
        )
    ],
    "pvd": [
        b"".join(
            line.ljust(127) + b"\n"
            for line in (
                b'<?xml version="1.0"?>',
                b'<VTKFile type="Collection" version="0.1"><Collection>',
                b'<DataSet timestep="0" file="run_vtk/000000/step.pvti"/>',
                b"",
                b"</Collection></VTKFile>",
            )
        )
    ],
    "npy": [path.read_bytes() for path in data.rglob("*.npy")],
    "safetensors": [
        b'{"__metadata__":{"a":"b"},"g/x":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]},'
        b'"g":{"dtype":"BOOL","shape":[],"data_offsets":[4,5]},'
        b'"../e":{"dtype":"C64","shape":[0,4294967296],"data_offsets":[5,5]},'
        b'"":{"dtype":"F4","shape":[2],"data_offsets":[5,6]}}\x00123456',
        struct.pack("<Q", 56) + b'{"x":{"dtype":"F64","shape":[1],"data_offsets":[0,8]}}  12345678',
        b'{"metadata":{"total_size":4},"weight_map":{"x":"./a.safetensors","y/z":"b/c"}}',
    ],
    "stl": [
        b"solid a\nfacet normal 0 0 1\nouter loop\n"
        + b"vertex 0 1 2\n" * 3
        + b"endloop\nendfacet\nendsolid",
        bytes(80) + struct.pack("<I12fH", 1, *range(12), 0),
    ],
    "zarr": [],
}
for code, filters, chunk in [
    ("|O", '{"id":"vlen-utf8"}', struct.pack("<II1sI", 2, 1, b"a", 0)),
    (">U1", '{"id":"shuffle","elementsize":4}', bytes(6) + b"ab"),
    ("<f4", '{"id":"delta","dtype":"f4","astype":"i2"},{"id":"fletcher32"}', bytes(8)),
    ("<f8", '{"id":"fixedscaleoffset","scale":2,"offset":1,"astype":"u1"}', b"ab"),
    ("<i2", '{"id":"astype","encode_dtype":"f2"},{"id":"lz4"}', b"\4\0\0\0\x40abcd"),
    ("|b1", '{"id":"packbits"}', b"\6\x80"),
]:
    fields = f'"shape":[2],"chunks":[2],"order":"C","dtype":"{code}","filters":[{filters}]'
    seeds["zarr"].append(f'{{"zarr_format":2,{fields}}}\0'.encode() + chunk)
seeds["zarr"].append(b'{"zarr_consolidated_format":1,"metadata":{"a/.zgroup":{}}}')
header = b"{'descr':'<U1','fortran_order':True,'shape':(1,2)}"
seeds["npy"].append(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + b"a\0\0\0" * 2)
for root in (data, Path("tests/shardtensor/io")):
    for path in [*root.rglob("zarr.json"), *root.rglob(".zarray")]:
        chunks = [
            file for file in path.parent.rglob("*") if file.is_file() and file.name[-1].isdigit()
        ]
        seeds["zarr"].append(
            b"".join(path.read_bytes().split())
            + b"\0"
            + (chunks[0].read_bytes() if chunks else b"")
        )
for name, inputs in seeds.items():
    if (corpus := work / name / "corpus").exists():
        for index, content in enumerate(inputs):
            (corpus / f"seed{index}").write_bytes(content)
