"""Times DTensor on the moves in a report of `shardtensor bench`: 2 ranks, Gloo, one thread each."""

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

RANKS = 2
WARM_UP_ROUNDS = 2
ROUNDS = 11
PLACEMENTS = {"S0": Shard(0), "S1": Shard(1), "R": Replicate(), "P": Partial()}
# How many times faster than DTensor our Gloo backend is to be.
TARGETS = {"S0 to S1, 4096x4096 float32": 6, "P to S0, 4096x4096 float32": 3}


def time_move(mesh: object, source: str, target: str, side: int) -> float:
    """The median time of one redistribution on the slowest rank, with its result checked."""
    rank = dist.get_rank()
    whole = (torch.arange(side * side) % 1009).float().reshape(side, side)
    local = whole / RANKS if source == "P" else whole.chunk(RANKS)[rank].clone()
    x = DTensor.from_local(local, mesh, [PLACEMENTS[source]])
    calls = 50 if side <= 64 else 1
    samples: list[float] = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            result = x.redistribute(mesh, [PLACEMENTS[target]]).to_local()
        seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        samples.append(seconds.item())
    expected = whole if target == "R" else whole.chunk(RANKS, int(target[1]))[rank]
    if not torch.equal(result, expected):
        raise RuntimeError(f"DTensor's {source} to {target} is wrong")
    return statistics.median(samples[WARM_UP_ROUNDS:])


def run_rank(rank: int, store: str, report: dict[str, dict[str, float]]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, ours in report.items():
        move = re.match(r"(\w+) to (\w+), (\d+)x", name)
        if move is None:
            continue
        seconds = time_move(mesh, move[1], move[2], int(move[3]))
        gloo, mpi = seconds / ours["ours on Gloo"], seconds / ours["ours on MPI"]
        verdict = ""
        if name in TARGETS:
            verdict = f"   target {TARGETS[name]} {'met' if gloo >= TARGETS[name] else 'MISSED'}"
        if rank == 0:
            print(f"{name}\n  DTensor {seconds * 1e3:.2f} ms", end="")
            print(f"   over ours on MPI {mpi:.1f}   on Gloo {gloo:.1f}{verdict}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"\nPyTorch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", json.loads(Path(sys.argv[1]).read_text()))
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=RANKS)
