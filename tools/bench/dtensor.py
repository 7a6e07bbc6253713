"""Times DTensor on cases in a report of `shardtensor bench`: 2 ranks, Gloo, one thread each."""

import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from report import add_figures, read_report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

RANKS = 2
WARM_UP_ROUNDS = 2
ROUNDS = 11
PLACEMENTS = {"S0": Shard(0), "S1": Shard(1), "R": Replicate(), "P": Partial()}
# Each target says how many times faster than DTensor our Gloo backend should be.
TARGETS = {
    "S0 to S1, 4096x4096 float32": 6 if os.environ.get("SHARDTENSOR_SAME_HOST") == "0" else 20,
    "P to S0, 4096x4096 float32": 3,
    "a + b, 8x8 float32": 30,
}


def median_time(run: Callable[[], torch.Tensor], calls: int, expected: torch.Tensor) -> float:
    """Returns the seconds of one call on the slowest rank, and checks its result."""
    samples: list[float] = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        samples.append(seconds.item())
    if not torch.equal(result.to_local() if isinstance(result, DTensor) else result, expected):
        raise RuntimeError("DTensor's result is wrong")
    return statistics.median(samples[WARM_UP_ROUNDS:])


def time_case(mesh: object, name: str) -> float | None:
    """Returns None for a case that DTensor is not timed on."""
    case = re.match(r"(?:(\w+) to (\w+)|a \+ b), (\d+)x", name)
    if case is None:
        return None
    source, target, side, rank = case[1] or "S0", case[2], int(case[3]), dist.get_rank()
    whole = (torch.arange(side * side) % 1009).float().reshape(side, side)
    local = whole / RANKS if source == "P" else whole.chunk(RANKS)[rank].clone()
    x = DTensor.from_local(local, mesh, [PLACEMENTS[source]])
    calls = 200 if side <= 64 else 1
    if target is None:
        y = x.clone()
        return median_time(lambda: x + y, calls, 2 * local)
    expected = whole if target == "R" else whole.chunk(RANKS, int(target[1]))[rank]
    return median_time(
        lambda: x.redistribute(mesh, [PLACEMENTS[target]]).to_local(), calls, expected
    )


def run_rank(rank: int, store: str, report: dict[str, dict[str, float]]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, times in report.items():
        seconds = time_case(mesh, name)
        if seconds is None or rank != 0:
            continue
        ratios = {who: seconds / own for who, own in times.items() if who.startswith("ours")}
        line = "".join(f"   over {who} {ratio:.1f}" for who, ratio in ratios.items())
        if name in TARGETS:
            is_met = ratios["ours" if "ours" in ratios else "ours on Gloo"] >= TARGETS[name]
            line += f"   target {TARGETS[name]} {'met' if is_met else 'MISSED'}"
        add_figures(sys.argv[1], name, {"DTensor": seconds})
        print(f"{name}\n  DTensor {seconds * 1e3:.3f} ms{line}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"\nPyTorch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", read_report(sys.argv[1]))
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=RANKS)
