"""Times PyTorch on the one-rank cases in a report of `shardtensor bench`, with one thread."""

import re
import statistics
import sys
import time
from collections.abc import Callable

import torch
from report import add_figures, read_report
from torch.nn import functional

WARM_UP_ROUNDS = 2
ROUNDS = 7
# Each target is the highest allowed ratio of our time on one rank to PyTorch's.
TARGETS = {
    "conv and backward, 1x32x1024x1024 float32": 0.8,
    "attention, 1x8x8192x64 float32": 1.25,
}


def convolution(shape: list[int]) -> Callable[[], object]:
    channels = shape[1]
    leaves = [
        (torch.rand(extents) - 0.5).requires_grad_()
        for extents in (shape, [channels, channels, 3, 3], [channels])
    ]
    gradient = torch.rand(shape) - 0.5

    def run() -> None:
        for leaf in leaves:
            leaf.grad = None
        functional.conv2d(*leaves, padding=1).backward(gradient)

    return run


def attention(shape: list[int]) -> Callable[[], object]:
    inputs = [torch.rand(shape) - 0.5 for _ in range(3)]
    return lambda: functional.scaled_dot_product_attention(*inputs)


def median_time(run: Callable[[], object]) -> float:
    samples: list[float] = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[WARM_UP_ROUNDS:])


def main() -> None:
    torch.set_num_threads(1)
    makers = {"conv and backward": convolution, "attention": attention}
    for name, times in read_report(sys.argv[1]).items():
        case = re.fullmatch(r"(.*), ([\dx]+) float32", name)
        if case is None or case[1] not in makers:
            continue
        seconds = median_time(makers[case[1]]([int(extent) for extent in case[2].split("x")]))
        ratio = times["one rank"] / seconds
        line = f"  PyTorch {seconds * 1e3:.1f} ms   one rank over it {ratio:.2f}"
        if name in TARGETS:
            line += f"   target {TARGETS[name]} {'met' if ratio <= TARGETS[name] else 'MISSED'}"
        add_figures(sys.argv[1], name, {"PyTorch": seconds})
        print(f"{name}\n{line}", flush=True)


if __name__ == "__main__":
    main()
