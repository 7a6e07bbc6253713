"""Runs under h5py: writes files with filters, links and virtual datasets.

It saves what h5py reads from each sound dataset as N.npy, and lists those in expected.json.
"""

import json
import os
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

VALUES = np.arange(6 * 40, dtype="i4").reshape(6, 40) // 3
COMPRESSORS = {
    "plain": {},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "blosc": hdf5plugin.Blosc(cname="lz4"),
    "blosc_zstd": hdf5plugin.Blosc(cname="zstd", shuffle=hdf5plugin.Blosc.BITSHUFFLE),
    "zstd": hdf5plugin.Zstd(),
    "bzip2": hdf5plugin.BZip2(),
}
listed = []


def expect(file, *names):
    for name in names or file:
        entry = {"file": file.filename, "name": name, "values": f"{len(listed)}.npy"}
        np.save(entry["values"], file[name][()].astype(file[name].dtype.name))
        listed.append(entry)


def write_filters():
    noise = np.random.default_rng(0).integers(0, 256, (5, 333), "u1")
    with h5py.File("filters.h5", "w") as file:
        for name, options in COMPRESSORS.items():
            for code, shuffle, summed in [("f4", 0, 0), (">i2", 1, 0), ("c16", 0, 1), ("f8", 1, 1)]:
                more = {"shuffle": bool(shuffle), "fletcher32": bool(summed), **options}
                chunks = (2, 40) if shuffle else (4, 33)
                file.create_dataset(
                    f"{name}_{code}", data=VALUES.astype(code), chunks=chunks, **more
                )
            sparse = file.create_dataset(
                name, (6, 40), "i4", chunks=(2, 40), fillvalue=7, **options
            )
            sparse[2] = 1
        # A chunk that does not shrink skips LZF.
        file.create_dataset("noise", data=noise, chunks=(3, 333), compression="lzf")
        for name, values in [("odd", noise), ("ones", np.full(2**20 + 3, 255, "u1"))]:
            file.create_dataset(name, data=values, chunks=values.shape, fletcher32=True)
        file.create_dataset("scaled", data=VALUES, scaleoffset=0, compression="gzip")
        file.create_dataset("unwritten", (3, 4), "f4", fill_time="never")
        expect(file)
    with h5py.File("bad_chunks.h5", "w") as file:
        for name in ("lzf", "blosc", "zstd"):
            options = {"dtype": "i4", **COMPRESSORS[name]}
            large = file.create_dataset(f"{name}_large", data=np.ones(9999), chunks=9999, **options)
            _, packed = large.id.read_direct_chunk((0,))
            for kind, content in [("bomb", packed), ("cut", packed[:9])]:
                made = file.create_dataset(f"{name}_{kind}", (500,), chunks=500, **options)
                made.id.write_direct_chunk((0,), content)
        summed = file.create_dataset("flipped", data=VALUES, chunks=VALUES.shape, fletcher32=True)
        summed.id.write_direct_chunk((0, 0), b"\1" + summed.id.read_direct_chunk((0, 0))[1][1:])
        file.create_dataset("unknown", data=VALUES, **hdf5plugin.Bitshuffle())


def add_virtual(file, name, shape, *mappings, dtype="i4"):
    """Each mapping has a place in the dataset, and a source."""
    layout = h5py.VirtualLayout(shape, dtype)
    for place, source in mappings:
        layout[place] = source
    file.create_virtual_dataset(name, layout, fillvalue=-5)


def source(path, name="x", shape=VALUES.shape):
    return h5py.VirtualSource(path, name, shape)


def write_sources():
    os.makedirs("data/sub")
    os.mkdir("data2")
    for number, path in enumerate(["data/a.h5", "data/sub/b.h5", "data/100%.h5", "data2/a.h5"]):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=VALUES + 1000 * number, chunks=(4, 16), compression="lzf")
            file["g/narrow"] = VALUES.astype(">i2")
            file["g/scalar"] = np.int32(9)
            file["up"] = h5py.ExternalLink("../a.h5", "x")
    os.symlink("sub/b.h5", "data/inside.h5")
    os.symlink("../data2/a.h5", "data/outside.h5")
    os.symlink("../data2", "data/elsewhere")
    os.mkfifo("data/pipe")


def write_sound_links():
    a, b, s = source("a.h5"), source("sub/b.h5"), np.s_
    with h5py.File("data/main.h5", "w") as file:
        file["own"] = VALUES
        file["soft"] = h5py.SoftLink("group/./narrow")
        file["group"] = h5py.ExternalLink("sub/b.h5", "/g")
        file["chain"] = h5py.ExternalLink("sub/b.h5", "up")
        file["absolute"] = h5py.ExternalLink(os.path.abspath("data/a.h5"), "x")
        file["moved"] = h5py.ExternalLink("/former/folder/a.h5", "x")
        file["symbolic"] = h5py.ExternalLink("inside.h5", "x")
        add_virtual(file, "stacked", (3, 6, 40), (0, a), (2, b))
        add_virtual(file, "side_by_side", (6, 80), (s[:, :40], a), (s[:, 40:], source(".", "own")))
        add_virtual(file, "interleaved", (12, 40), (s[::2], a), (s[1::2], b))
        add_virtual(file, "thinned", (3, 13), (s[:], a[1::2, 2::3]))
        blocks = h5py.MultiBlockSlice(start=1, stride=5, count=8, block=3)
        add_virtual(file, "blocks", (6, 40), (s[:, blocks], a[:, h5py.MultiBlockSlice(0, 9, 4, 6)]))
        add_virtual(file, "reshaped", (5, 4, 9), (s[:], a[:, 5:35]))
        add_virtual(file, "overlapping", (8, 40), (s[:6], a), (s[2:], b))
        add_virtual(file, "widened", (6, 40), (s[:], source("a.h5", "g/narrow")), dtype="f8")
        add_virtual(file, "from_scalar", (2,), (1, source("a.h5", "g/scalar", ())))
        add_virtual(file, "percent", (6, 40), (s[:], source("100%%.h5")))
        add_virtual(file, "nested", (6, 40), (s[:], source(".", "interleaved", (12, 40))[3:9]))
    with h5py.File("data/main.h5") as file:
        expect(file, "group/scalar", *(name for name in file if name != "group"))
    with h5py.File("data/stack.h5", "w") as file:
        first, second = source("a.h5", "g/narrow"), source("sub/b.h5", "g/narrow")
        add_virtual(file, "x", (2, 14), (0, first[0, ::3]), (1, second[3, ::3]), dtype="i2")


def write_bad_links():
    everything = np.s_[:]
    with h5py.File("data/bad.h5", "w") as file:
        for name, path in {
            "parent": "../data2/a.h5",
            "absolute": os.path.abspath("data2/a.h5"),
            "symbolic": "outside.h5",
            "folder": "elsewhere/a.h5",
            "detour": "nowhere/../outside.h5",
            "missing": "gone.h5",
            "pipe": "pipe",
        }.items():
            file[f"link_{name}"] = h5py.ExternalLink(path, "x")
            add_virtual(file, f"virtual_{name}", VALUES.shape, (everything, source(path)))
        file["second_step"] = h5py.ExternalLink("a.h5", "up")
        file["dangling"] = h5py.ExternalLink("a.h5", "y")
        file["soft_loop"] = h5py.SoftLink("/soft_loop")
        file["link_loop"] = h5py.ExternalLink("bad.h5", "link_loop")
        for name, mapped in {
            "virtual_loop": source(".", "virtual_loop"),
            "no_dataset": source("a.h5", "y"),
            "through_link": source(".", "link_parent"),
            "shrunk": source("a.h5", shape=(9, 40))[3:],
        }.items():
            add_virtual(file, name, VALUES.shape, (everything, mapped))
        add_virtual(file, "narrowed", VALUES.shape, (everything, source("a.h5")), dtype="i1")
        endless = np.s_[: h5py.h5s.UNLIMITED]
        layout = h5py.VirtualLayout(VALUES.shape, "i4", maxshape=(None, 40))
        layout[endless] = h5py.VirtualSource("a.h5", "x", VALUES.shape, maxshape=(None, 40))[
            endless
        ]
        file.create_virtual_dataset("endless", layout)
    with h5py.File("data/round.h5", "w") as file:
        file["left"] = file["right"] = h5py.ExternalLink("round.h5", "/")


def write_odd_members():
    with h5py.File("odd.h5", "w") as file:
        file["time"] = np.arange(6.0)
        file["time"].make_scale()
        file["u"] = VALUES[:, 0]
        file["u"].dims[0].attach_scale(file["time"])
        space = h5py.h5s.create_simple((2,))
        bits = h5py.h5d.create(file.id, b"bits", h5py.h5t.STD_B8LE, space)
        bits.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([1, 200], "u1"), h5py.h5t.STD_B8LE)
        expect(file)
        file["wide"] = np.zeros([1] * 17)
        file["worded"] = file["zarr.json"] = np.ones(2)
        file["worded"].attrs["_FillValue"] = "-999"


def write_padded_texts():
    """Writes texts that end in blanks, which are padding in Fortran's type but not in C's."""
    texts = np.array([b"Oslo    ", b"La Paz  ", b"        "])
    with h5py.File("padded.h5", "w") as file:
        for name, base in {"fortran": h5py.h5t.FORTRAN_S1, "c": h5py.h5t.C_S1}.items():
            kind = base.copy()
            kind.set_size(8)
            made = h5py.h5d.create(file.id, name.encode(), kind, h5py.h5s.create_simple((3,)))
            made.write(h5py.h5s.ALL, h5py.h5s.ALL, texts, kind)
            attribute = h5py.h5a.create(made, b"place", kind, h5py.h5s.create(h5py.h5s.SCALAR))
            attribute.write(texts[1:2].reshape(()), kind)


write_filters()
write_padded_texts()
write_odd_members()
write_sources()
write_sound_links()
write_bad_links()
Path("expected.json").write_text(json.dumps(listed))
