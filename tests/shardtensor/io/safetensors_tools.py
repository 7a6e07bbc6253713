"""Uses the safetensors library.

safetensors_tools.py write: writes samples, and lists the damaged ones that the library refuses.
safetensors_tools.py compare A B ...: fails unless each pair of files holds the same tensors.
"""

import json
import struct
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import load_file, save_file

DTYPES = [*"? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8".split(), ml_dtypes.bfloat16]
random = np.random.default_rng(0)


def values(shape, dtype):
    array = random.uniform(-100, 100, shape) + 1j * random.uniform(size=shape)
    array = np.asarray(array if dtype == "c8" else array.real)
    return np.asarray(array > 0) if dtype == "?" else array.astype(dtype)


def write_samples():
    tensors = {np.dtype(dtype).name: values((5, 7), dtype) for dtype in DTYPES}
    tensors |= {
        "scalar": values((), "f4"),
        "empty": values((0, 3), "f4"),
        "short": values((2,), "i1"),
        "large": values((3, 700, 601), "f4"),
        'a group/\u00e9 "\\\n': values((4,), "f8"),
    }
    save_file(tensors, "all.safetensors", {"note": 'a "text"'})
    for name in ("large", "float16"):
        np.save(f"{name}.npy", tensors[name])
    # Hugging Face's cache keeps every file under its hash, and links to it.
    snapshot = Path("snapshots/main")
    snapshot.mkdir(parents=True)
    Path("blobs").mkdir()
    files = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for number, file in enumerate(sorted(set(files.values()))):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, f"blobs/{number}")
        (snapshot / file).symlink_to(f"../../blobs/{number}")
    Path("blobs/index").write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": files}))
    (snapshot / "model.safetensors.index.json").symlink_to("../../blobs/index")
    small = {"narrow": values((4,), ml_dtypes.float8_e4m3fn), "plain": values((4,), "f4")}
    save_file(small, "float8.safetensors")


def write_module():
    """The names and shapes are those of PyTorch's modules that io_program's model mirrors."""
    shapes = {
        "0.weight": (4, 3, 3, 2),
        "0.bias": (4,),
        **{f"1.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")},
        "2.weight": (4, 5, 2, 2),
        "2.bias": (5,),
        "3.weight": (6, 5),
        "3.bias": (6,),
        "4.in_proj_weight": (18, 6),
        **{f"{layer}.in_proj_bias": (18,) for layer in (4, 5)},
        **{f"{layer}.out_proj.weight": (6, 6) for layer in (4, 5)},
        **{f"{layer}.out_proj.bias": (6,) for layer in (4, 5)},
        "5.q_proj_weight": (6, 6),
        "5.k_proj_weight": (6, 4),
        "5.v_proj_weight": (6, 4),
    }
    state = {name: values(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}
    count = {"1.num_batches_tracked": np.array(7)}
    save_file(state | count, "narrow.safetensors")
    save_file({k: v.astype("f4") for k, v in state.items()} | count, "wide.safetensors")


def write_damaged():
    def entry(begin, end, shape=None, dtype="U8"):
        shape = [end - begin] if shape is None else shape
        return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}

    def framed(header, data_bytes, length=None):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        return struct.pack("<Q", length or len(text)) + text + bytes(data_bytes)

    samples = {
        "which overlap": framed({"a": entry(0, 4), "b": entry(2, 6)}, 6),
        "a hole of 2 bytes": framed({"a": entry(0, 2), "b": entry(4, 6)}, 6),
        "3 bytes after its last tensor": framed({"a": entry(0, 2)}, 5),
        "its data needs 4 bytes": framed({"a": entry(0, 4)}, 3),
        "its header needs 99 bytes": framed({}, 0, 99),
        "over the limit": framed({}, 0, 2**31),
        "4 bytes where 16 belong": framed({"a": entry(0, 4, dtype="F32")}, 4),
        "overflows": framed({"a": entry(0, 0, [2**32, 2**32])}, 0),
        "not whole bytes": framed({"a": entry(0, 1, [3], "F4")}, 1),
        "not negative": framed({"a": entry(0, 1, [-1, -1])}, 1),
        "an end that is not before": framed({"a": entry(4, 0, [4])}, 4),
        "an object of strings": framed({"__metadata__": {"a": 1}}, 0),
        "damaged JSON": framed(b'{"\xff": 1}', 0),
        "NUL": framed(b"{}\0x", 0),
        "JSON values": framed(b'{"a":[' + b"0," * 2000000 + b"0]}", 0),
        "64 deep": framed(b'{"a":' + b"[" * 100000, 0),
    }
    for number, content in enumerate(samples.values()):
        Path(f"damaged{number}.safetensors").write_bytes(content)
        try:
            safetensors.deserialize(content)
        except safetensors.SafetensorError:
            continue
        sys.exit(f"the library reads sample {number}")
    print(json.dumps(list(samples)))


def compare(expected, found):
    expected, found = load_file(expected), load_file(found)
    assert sorted(found) == sorted(expected), sorted(found)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


if sys.argv[1] == "write":
    with np.errstate(invalid="ignore"):
        write_samples()
    write_module()
    write_damaged()
else:
    for pair in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        compare(*pair)
