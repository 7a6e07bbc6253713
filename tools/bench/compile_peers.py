"""Times a peer on the cases in a report of compile_bench: compile_peers.py REPORT [PEER]

Without a peer, it compares the times that the report has with the targets. The workloads are those
of compile_bench.cc. Each peer is imported where it is used, since no environment has them all.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from report import add_figures, read_report

# This is an array of NumPy or of a peer, or one of Devito's expressions.
Array: TypeAlias = Any
Roll = Callable[[Array, int, int], Array]
# A sample takes a case's steps from its inputs, and returns its seconds and its results.
Sample = Callable[[], tuple[float, Sequence[Array]]]

WARM_UP_ROUNDS = 2
ROUNDS = 11
TORCH = "torch.compile"
# Each target is the highest allowed ratio of our time to a peer's. A case that is not listed by its
# full name has the targets of its workload.
TARGETS = {
    "chain and sum": {TORCH: 0.9},
    "chain gradient": {TORCH: 1.0},
    "Gray-Scott": {TORCH: 0.6, "Devito": 1.0},
    "Gray-Scott, 128x128 float32": {"JAX": 0.8},
    "Gray-Scott gradient": {TORCH: 0.7},
    "wave": {TORCH: 1.0, "Devito": 1.0},
    "equation of state": {TORCH: 1.0},
    "nonlinear diffusion": {TORCH: 0.6, "Devito": 1.0},
}
FIRST_CALL_TARGET = 0.1
# The wave is also timed as a kernel, which has this target beside Devito.
KERNEL_TARGET = 0.85
CHECKSUM_TOLERANCES = {"float32": 1e-4, "float64": 1e-10}
INPUT_RANGES: dict[str, list[tuple[float, float]]] = {
    "chain and sum": [(-1, 1), (-1, 1)],
    "chain gradient": [(-1, 1), (-1, 1)],
    "Gray-Scott": [(0.4, 1), (0.05, 0.35)],
    "Gray-Scott gradient": [(0.4, 1), (0.05, 0.35)],
    "wave": [(-1, 1), (-1, 1), (0.05, 0.1)],
    "equation of state": [(0, 30), (30, 40), (0, 500)],
    "nonlinear diffusion": [(0, 1)],
}
WAVE_WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
RADIUS = len(WAVE_WEIGHTS) - 1


def pattern(shape: Sequence[int], number: int, low: float, high: float) -> Array:
    indices = np.indices(shape, sparse=True)
    phase = sum(((0.11 + 0.07 * dim + 0.05 * number) * i for dim, i in enumerate(indices)), number)
    return low + (high - low) * (0.5 + 0.5 * np.sin(phase))


def checksum(results: Sequence[Array]) -> float:
    arrays = map(np.asarray, results)
    return sum(float(np.sum(pattern(x.shape, 0, 0, 1) * x * x, dtype=np.float64)) for x in arrays)


@dataclass
class Case:
    workload: str
    shape: tuple[int, ...]
    dtype: str
    steps: int
    targets: dict[str, float]

    def inputs(self) -> list[Array]:
        return [
            pattern(self.shape, number, low, high).astype(self.dtype)
            for number, (low, high) in enumerate(INPUT_RANGES[self.workload])
        ]


def parse_case(name: str, figures: dict[str, float]) -> Case:
    workload, array = name.split(", ")
    extents, dtype = array.split()
    shape = tuple(map(int, extents.split("x")))
    return Case(workload, shape, dtype, int(figures["steps"]), TARGETS.get(name, TARGETS[workload]))


def chain(x: Array, y: Array) -> Array:
    t = (x * y + 0.5).tanh() * x - y
    return ((t * t + 1).sqrt() * 0.25 - x).sum()


def gray_scott(roll: Roll, u: Array, v: Array) -> list[Array]:
    def laplacian(f: Array) -> Array:
        return roll(f, 1, 0) + roll(f, -1, 0) + roll(f, 1, 1) + roll(f, -1, 1) - 4 * f

    r = u * v * v
    return [u + 0.16 * laplacian(u) - r + 0.035 * (1 - u), v + 0.08 * laplacian(v) + r - 0.1 * v]


def nonlinear_diffusion(roll: Roll, u: Array) -> list[Array]:
    k = 0.05 + 0.1 * u * u

    def divergence(dim: int) -> Array:
        flux = 0.5 * (k + roll(k, -1, dim)) * (roll(u, -1, dim) - u)
        return flux - roll(flux, 1, dim)

    return [u + divergence(0) + divergence(1)]


PERIODIC_STEPS: dict[str, Callable[..., list[Array]]] = {
    "Gray-Scott": gray_scott,
    "Gray-Scott gradient": gray_scott,
    "nonlinear diffusion": nonlinear_diffusion,
}


def interior(padded: Array, along: int = 0, offset: int = 0) -> Array:
    starts = [RADIUS + (offset if dim == along else 0) for dim in range(3)]
    ends = [start + padded.shape[dim] - 2 * RADIUS for dim, start in enumerate(starts)]
    return padded[starts[0] : ends[0], starts[1] : ends[1], starts[2] : ends[2]]


def wave_in_place(padded: Array, before: Array, c: Array) -> None:
    u = interior(padded)
    laplacian = 3 * WAVE_WEIGHTS[0] * u
    for k in range(1, RADIUS + 1):
        around = [interior(padded, dim, offset) for dim in range(3) for offset in (-k, k)]
        laplacian = laplacian + WAVE_WEIGHTS[k] * sum(around[1:], around[0])
    before.copy_(2 * u - before + c * laplacian)


def density(t: Array, s: Array, p: Array) -> Array:
    def polynomial(*coefficients: float) -> Array:
        value = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            value = coefficient + t * value
        return value

    s15 = s * s.sqrt()
    at_surface = (
        polynomial(1000, 7e-2, -9e-3, 1e-4, -1e-6, 7e-9)
        + s * polynomial(0.8, -4e-3, 8e-5, -8e-7, 5e-9)
        + s15 * polynomial(-6e-3, 1e-4, -2e-6)
        + 5e-4 * s * s
    )
    k0 = (
        polynomial(2e4, 150, -2, 1e-2, -5e-5)
        + s * polynomial(55, -0.6, 1e-2, -6e-5)
        + s15 * polynomial(8e-2, 2e-2, -5e-4)
    )
    k1 = polynomial(3, 1e-3, 1e-4, -6e-7) + s * polynomial(2e-3, -1e-5, -2e-6) + 2e-4 * s15
    k2 = polynomial(9e-5, -6e-6, 5e-8) + s * polynomial(-1e-6, 2e-8, 9e-10)
    return at_surface / (1 - p / (k0 + p * (k1 + p * k2)))


def timed(run: Callable[[], Sequence[Array]]) -> tuple[float, Sequence[Array]]:
    start = time.perf_counter()
    results = run()
    return time.perf_counter() - start, results


def torch_workload(torch: ModuleType, case: Case) -> Sample:
    inputs = [torch.from_numpy(x).clone() for x in case.inputs()]
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)

    def gradient(loss: Callable[..., Array]) -> Sample:
        leaves = [x.requires_grad_() for x in inputs]
        return partial(timed, lambda: torch.autograd.grad(loss(*leaves), leaves))

    if case.workload == "chain gradient":
        return gradient(compiled(chain))

    if case.workload in ("chain and sum", "equation of state"):
        formula = compiled(chain if case.workload == "chain and sum" else density)

        def repeat() -> list[Array]:
            for _ in range(case.steps):
                result = formula(*inputs)
            return [result]

        return partial(timed, repeat)

    if case.workload == "wave":
        # Keeping ghost cells and writing in place is much faster than `pad`.
        wave_step = compiled(wave_in_place)

        def propagate(u: Array, before: Array) -> list[Array]:
            for _ in range(case.steps):
                wave_step(u, interior(before), inputs[2])
                u, before = before, u
            return [interior(u)]

        return lambda: timed(
            partial(propagate, *(torch.nn.functional.pad(x, [RADIUS] * 6) for x in inputs[:2]))
        )

    step = compiled(PERIODIC_STEPS[case.workload])

    def advance(*fields: Array) -> Sequence[Array]:
        for _ in range(case.steps):
            fields = step(torch.roll, *fields)
        return fields

    if case.workload == "Gray-Scott gradient":
        sum_of_squares = compiled(lambda v: (v * v).sum())
        return gradient(lambda u, v: sum_of_squares(advance(u, v)[1]))
    return partial(timed, partial(advance, *inputs))


def torch_sample(case: Case) -> Sample:
    import torch
    from torch._inductor.utils import run_and_get_code

    sample = torch_workload(torch, case)
    _, sources = run_and_get_code(sample)
    if not sources or not all("at::vec::Vectorized" in source for source in sources):
        sys.exit(f"torch.compile did not vectorise {case.workload}, so its time would be unfair")
    return sample


def devito_sample(case: Case) -> Sample:
    import devito

    inputs = case.inputs()
    extent = tuple(cells - 1 for cells in case.shape)
    grid = devito.Grid(case.shape, extent=extent, dtype=np.dtype(case.dtype).type)
    t = grid.stepping_dim
    if case.workload == "wave":
        # With two time levels, the next field overwrites the one before.
        u = devito.TimeFunction(
            name="u", grid=grid, space_order=2 * RADIUS, time_order=2, save=devito.Buffer(2)
        )
        c = devito.Function(name="c", grid=grid, space_order=0)
        c.data[:] = inputs[2]
        equations = [devito.Eq(u.forward, 2 * u - u.backward + c * u.laplace)]
        fields, levels = [u], [inputs[:2]]
    else:
        x, y = grid.dimensions
        rows, columns = case.shape
        fields = [devito.TimeFunction(name=name, grid=grid) for name in "uv"[: len(inputs)]]
        levels = [[values] for values in inputs]

        def roll(expression: Array, shift: int, dim: int) -> Array:
            along = grid.dimensions[dim]
            return expression.subs(along, along - shift * along.spacing)

        # Devito has no periodic boundaries, so these equations fill the ghost cells.
        equations = [
            devito.Eq(ghost, owned)
            for f in fields
            for ghost, owned in [
                (f[t, -1, y], f[t, rows - 1, y]),
                (f[t, rows, y], f[t, 0, y]),
                (f[t, x, -1], f[t, x, columns - 1]),
                (f[t, x, columns], f[t, x, 0]),
            ]
        ]
        updates = PERIODIC_STEPS[case.workload](roll, *fields)
        equations += [devito.Eq(f.forward, new) for f, new in zip(fields, updates, strict=True)]
    operator = devito.Operator(equations, subs=grid.spacing_map)

    def sample() -> tuple[float, Sequence[Array]]:
        for field, starts in zip(fields, levels, strict=True):
            for level, values in enumerate(starts):
                field.data[level] = values
        # Devito's own timers leave out the milliseconds that Python takes to start a run.
        sections = operator.apply(time_m=2, time_M=case.steps + 1)
        seconds = sum(section.time for section in sections.values())
        return seconds, [field.data[case.steps % 2] for field in fields]

    return sample


def jax_sample(case: Case) -> Sample:
    import jax

    step = partial(PERIODIC_STEPS[case.workload], jax.numpy.roll)
    advance = jax.jit(
        lambda start: jax.lax.scan(lambda now, _: (step(*now), None), start, length=case.steps)[0]
    )
    inputs = [jax.numpy.asarray(x) for x in case.inputs()]
    return partial(timed, lambda: jax.block_until_ready(advance(inputs)))


PEERS = {TORCH: torch_sample, "Devito": devito_sample, "JAX": jax_sample}


def time_peer(report: str, peer: str) -> None:
    for name, figures in read_report(report).items():
        case = parse_case(name, figures)
        if peer not in case.targets:
            continue
        sample = PEERS[peer](case)
        samples = [sample()[0] for _ in range(WARM_UP_ROUNDS + ROUNDS)]
        seconds = statistics.median(samples[WARM_UP_ROUNDS:]) / case.steps
        total = checksum(sample()[1])
        print(f"{name:40} {seconds * 1e3:9.4f} ms a step   {peer:21} checksum {total:.9g}")
        sys.stdout.flush()
        if not abs(total / figures["checksum"] - 1) < CHECKSUM_TOLERANCES[case.dtype]:
            sys.exit(f"{name}: {peer} has the checksum {total}, and we have {figures['checksum']}")
        add_figures(report, name, {peer: seconds})


def verdict(value: float, target: float) -> str:
    return f"target {target} {'met' if value <= target else 'MISSED'}"


def compare(report: str) -> None:
    print()
    for name, figures in read_report(report).items():
        print(f"{name}: {figures['ours'] * 1e3:.4g} ms a step")
        for peer, target in parse_case(name, figures).targets.items():
            ratio = figures["ours"] / figures[peer]
            times = f"{peer:13} {figures[peer] * 1e3:8.4g} ms   ours over it {ratio:5.2f}"
            print(f"  {times}   {verdict(ratio, target)}")
        if "kernel" in figures:
            ratio = figures["kernel"] / figures["Devito"]
            print(
                f"  {f'as a kernel, over Devito {ratio:5.2f}':46}   {verdict(ratio, KERNEL_TARGET)}"
            )
        extra = figures["first call"]
        print(f"  {f'first call {extra:+.3f} s':46}   {verdict(extra, FIRST_CALL_TARGET)}")


def main() -> None:
    if len(sys.argv) > 2:
        time_peer(sys.argv[1], sys.argv[2])
    else:
        compare(sys.argv[1])


if __name__ == "__main__":
    main()
