"""Writes an array as .npy, Zarr and NetCDF-4, and times a command and its peers on reading it.

Usage: files.py REPORT COMMAND...
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

SIDE = 16384
ROUNDS = 7
SPARE_MEBIBYTES = 128
# Without sizes of its own, libnetcdf chooses chunks of about 16 MiB.
NETCDF_ENCODINGS: dict[str, dict[str, object]] = {
    "contiguous NetCDF-4": {"contiguous": True},
    "NetCDF-4 in chunks of 1024x1024": {"chunksizes": (1024, 1024)},
    "deflated NetCDF-4 in default chunks": {"zlib": True, "complevel": 1, "shuffle": True},
}


def verdict(figure: float, target: float) -> str:
    return f"{figure:.2f}   target {target} {'met' if figure <= target else 'MISSED'}"


def read_with_zarr_python(path: str) -> object:
    return zarr.open_array(path, mode="r")[...]


def read_with_xarray(path: str) -> object:
    return xr.load_dataarray(path, engine="netcdf4")


def median_seconds(read: Callable[[str], object], path: str) -> float:
    samples: list[float] = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        read(path)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def compare(name: str, path: str, total: float) -> dict[str, dict[str, float]]:
    os.sync()
    ours = json.loads(subprocess.check_output([*sys.argv[2:], path]))
    if not math.isclose(ours["sum"], total, rel_tol=1e-6):
        raise RuntimeError(f"the sum is {ours['sum']}, and not {total}")
    if "plain read" in ours:
        peer, seconds, target = "plain read", ours["plain read"], 1.2
    elif path.endswith(".nc"):
        peer, seconds, target = "xarray", median_seconds(read_with_xarray, path), 1.0
    else:
        peer, seconds, target = "zarr-python", median_seconds(read_with_zarr_python, path), 1.0
    print(
        f"{name}\n  ours {ours['ours']:.3f} s   {peer} {seconds:.3f} s"
        f"   ratio {verdict(ours['ours'] / seconds, target)}\n"
        f"  MiB beyond the shard {verdict(ours['beyond shard'] / 2**20, SPARE_MEBIBYTES)}",
        flush=True,
    )
    return {name: {"ours": ours["ours"], peer: seconds, "beyond shard": ours["beyond shard"]}}


def main() -> None:
    # Both sides get the same two cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    # The array is a smooth field with noise, kept to three decimals so that it compresses somewhat.
    wave = np.sin(np.arange(SIDE, dtype=np.float32) / 300)
    field = np.random.default_rng(0).random((SIDE, SIDE), np.float32) / 10
    field = np.round(field + 1 + np.outer(wave, wave), 3)
    total = float(field.sum(dtype=np.float64))
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/a.npy", field)
        report = compare(".npy", f"{folder}/a.npy", total)
        for chunks in ((1024, 1024), (320, 320)):
            zarr.create_array(f"{folder}/a.zarr", data=field, chunks=chunks, overwrite=True)
            name = f"zstd Zarr in chunks of {chunks[0]}x{chunks[1]}"
            report |= compare(name, f"{folder}/a.zarr", total)
        data = xr.Dataset({"a": (("y", "x"), field)})
        for name, encoding in NETCDF_ENCODINGS.items():
            data.to_netcdf(f"{folder}/a.nc", engine="netcdf4", encoding={"a": encoding})
            report |= compare(name, f"{folder}/a.nc", total)
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
