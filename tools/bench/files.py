"""Writes an array as .npy and Zarr, and times zarr-python and a command on reading it.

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
from pathlib import Path

import numpy as np
import zarr

SIDE = 16384
ROUNDS = 7
SPARE_MEBIBYTES = 128


def verdict(figure: float, target: float) -> str:
    return f"{figure:.2f}   target {target} {'met' if figure <= target else 'MISSED'}"


def time_zarr_python(path: str) -> float:
    samples: list[float] = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        zarr.open_array(path, mode="r")[...]
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def compare(name: str, path: str, total: float) -> dict[str, dict[str, float]]:
    os.sync()
    ours = json.loads(subprocess.check_output([*sys.argv[2:], path]))
    if not math.isclose(ours["sum"], total, rel_tol=1e-6):
        raise RuntimeError(f"the sum is {ours['sum']}, and not {total}")
    peer, target = ("plain read", 1.2) if "plain read" in ours else ("zarr-python", 1.0)
    seconds = ours.get(peer) or time_zarr_python(path)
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
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
