"""Fills in pages from the reports of tools/bench/page: page.py FOLDER PAGE...

A table goes between the lines `<!-- NAME -->` and `<!-- end -->`.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from report import Report, read_report

Row = list[str]

MOVES = {
    "S0 to S1": "Rows to columns",
    "S0 to R": "Gathering rows",
    "P to R": "Summing onto every rank",
    "P to S0": "Summing into rows",
}
# Each range of sizes has its name and its largest matrix, in bytes.
SIZE_RANGES = {"1 to 4 KiB": 5 << 10, "8 KiB to 1 MiB": 3 << 19, "2 to 256 MiB": 1 << 40}
COMPILERS = ["torch.compile", "Devito", "JAX"]
HEADLINE_COMPILED = {
    "chain and sum, 4096x4096 float32": "Elementwise chain and sum, 4096x4096",
    "chain gradient, 4096x4096 float32": "The chain's gradient",
    "Gray-Scott, 2048x2048 float32": "Gray-Scott reaction-diffusion, 2048x2048",
    "Gray-Scott gradient, 2048x2048 float32": "Its gradient through 20 steps",
    "Gray-Scott, 128x128 float32": "Gray-Scott, 128x128",
    "wave, 256x256x256 float32": "3-D wave of order 8, 256x256x256",
    "equation of state, 1000x1000 float64": "Equation of state, a million cells in float64",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{number(seconds)} s"
    return f"{number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{number(seconds * 1e6)} us"


def mebibytes(count: float) -> str:
    return f"{number(count / 2**20)} MiB"


def table(heading: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|-" * len(heading) + "|", *lines[1:]])


def cases(report: Report, pattern: str) -> Report:
    return {name: times for name, times in report.items() if re.match(pattern, name)}


def ours(times: dict[str, float]) -> float:
    """Returns our time on the default backend, or on the one that the case used."""
    return next(times[name] for name in ("ours on Gloo", "ours", "ours on MPI") if name in times)


def beside(own: float, baseline: float | None) -> Row:
    return ["", ""] if baseline is None else [duration(baseline), f"{own / baseline:.2f}"]


def against_first(report: Report, pattern: str, baselines: list[str]) -> list[Row]:
    """Compares each case with the first of the baselines that it has."""
    rows = []
    for name, times in cases(report, pattern).items():
        baseline = next(baseline for baseline in baselines if baseline in times)
        rows.append([name, duration(ours(times)), baseline, *beside(ours(times), times[baseline])])
    return rows


def ratio_range(ratios: list[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def moves_by_size(report: Report) -> str:
    rows = []
    for move, words in MOVES.items():
        ratios: dict[str, list[float]] = {name: [] for name in SIZE_RANGES}
        for name, times in cases(report, rf"(\w+, )?{move},").items():
            size = 4 * int(re.findall(r"(\d+)x", name)[0]) ** 2
            size_range = next(label for label, most in SIZE_RANGES.items() if size <= most)
            ratios[size_range].append(ours(times) / times["plain MPI"])
        rows.append([f"{words} ({move})", *map(ratio_range, ratios.values())])
    return table(["Move of a float32 matrix", *SIZE_RANGES], rows)


def headline_steps(main: Report) -> str:
    def ratios(pattern: str, baseline: str) -> str:
        return ", ".join(
            f"{ours(times) / times[baseline]:.2f} at {name.split()[-2]}"
            for name, times in cases(main, pattern).items()
        )

    return table(
        ["Step", "Our time over hand-written code's"],
        [
            ["2-D heat stencil", ratios("heat", "plain MPI")],
            ["3-D wave stencil", ratios("wave", "plain MPI")],
            ["3-D FFT, beside FFTW-MPI", ratios("fftn", "FFTW-MPI")],
        ],
    )


def over_compilers(times: dict[str, float]) -> str:
    return ", ".join(
        f"{ours(times) / times[peer]:.2f} of {peer}" for peer in COMPILERS if peer in times
    )


def headline_compiled_steps(report: Report) -> str:
    return table(
        ["Array-style step under `st::compile`", "Our time over the peer's"],
        ([words, over_compilers(report[name])] for name, words in HEADLINE_COMPILED.items()),
    )


def compiled_steps(report: Report) -> str:
    def beside_peer(times: dict[str, float], peer: str) -> str:
        return "{} ({})".format(*beside(ours(times), times[peer])) if peer in times else ""

    rows = (
        [
            name,
            duration(times["uncompiled"]),
            duration(ours(times)),
            *(beside_peer(times, peer) for peer in COMPILERS),
        ]
        for name, times in report.items()
    )
    first_call = max(0, *(times["first call"] for times in report.values()))
    return (
        table(["Case", "Without `compile`", "Ours", *COMPILERS], rows)
        + f"\n\nOur first call took at most {duration(first_call)} more than later ones."
    )


def simulation(report: Report, compiled: Report) -> str:
    """Compares each case with all its baselines, and the wave's kernel with Devito."""
    waves = {
        name.replace("wave", "wave kernel"): {"ours": times["kernel"], "Devito": times["Devito"]}
        for name, times in compiled.items()
        if "kernel" in times
    }

    def over_baselines(times: dict[str, float]) -> str:
        return ", ".join(
            f"{ours(times) / seconds:.2f} of {baseline}"
            for baseline, seconds in times.items()
            if baseline not in ("ours", "checksum")
        )

    return table(
        ["Case", "Ours", "Ratios"],
        (
            [name, duration(ours(times)), over_baselines(times)]
            for name, times in sorted((report | waves).items(), key=lambda case: case[0].lower())
        ),
    )


def machine() -> str:
    def first_line(*command: str) -> str:
        return subprocess.check_output(command, text=True).splitlines()[0]

    def value(path: str, key: str) -> str:
        return str(re.findall(rf'^{key}\s*[:=]\s*"?([^"\n]*)', Path(path).read_text(), re.M)[0])

    family, model = (value("/proc/cpuinfo", key) for key in ("cpu family", "model"))
    return table(
        ["Processor", "Cores", "System", "GCC", "Open MPI"],
        [
            [
                f"{value('/proc/cpuinfo', 'model name')} (family {family}, model {model})",
                str(len(os.sched_getaffinity(0))),
                value("/etc/os-release", "PRETTY_NAME"),
                first_line("g++", "-dumpfullversion"),
                first_line("mpirun", "--version").split()[-1],
            ]
        ],
    )


def moves(main: Report) -> str:
    return table(
        ["Case", "Ours", "Plain MPI", "Ratio", "DTensor", "Times faster"],
        (
            [
                name,
                duration(ours(times)),
                *beside(ours(times), times["plain MPI"]),
                duration(times["DTensor"]),
                number(times["DTensor"] / ours(times)),
            ]
            for name, times in cases(main, r"\w+ to \w+,").items()
        ),
    )


def moves_with_path_off(report: Report) -> str:
    return table(
        ["Case", "Ours on MPI", "Plain MPI", "Ratio", "Ours on Gloo", "Plain Gloo", "Ratio"],
        (
            [
                name,
                duration(times["ours on MPI"]),
                *beside(times["ours on MPI"], times["plain MPI"]),
                duration(times["ours on Gloo"]),
                *beside(times["ours on Gloo"], times.get("plain Gloo")),
            ]
            for name, times in report.items()
        ),
    )


def operators(main: Report) -> list[Row]:
    rows = against_first(main, r"a \+ b, 8x8", ["DTensor"])
    for name, times in cases(main, "small operators").items():
        rows += [
            [
                f"{variant},{name.split(',')[1]}",
                duration(own),
                "a + b",
                *beside(own, times["a + b"]),
            ]
            for variant, own in times.items()
            if variant != "a + b"
        ]
    pattern = r"(a [+*] \S+|sum|matmul), \d\d+x|fftn|backward|knn"
    baselines = ["plain loop", "plain BLAS", "FFTW-MPI", "linear", "n log n"]
    return rows + against_first(main, pattern, baselines)


def large_samples(main: Report) -> str:
    return table(
        ["Case", "One rank", "PyTorch", "Ratio", "2 ranks", "Over one"],
        (
            [
                name,
                duration(times["one rank"]),
                *beside(times["one rank"], times["PyTorch"]),
                duration(ours(times)),
                f"{ours(times) / times['one rank']:.2f}",
            ]
            for name, times in cases(main, "conv|attention").items()
        ),
    )


def memory(report: Report) -> str:
    rows = []
    for name, sizes in report.items():
        whole = sizes.get("one rank") or sizes["replicated"]
        figures = [mebibytes(whole), mebibytes(ours(sizes)), f"{ours(sizes) / whole:.2f}"]
        rows.append([name.removeprefix("memory of "), *figures])
    return table(["Case", "Unsharded", "Each of 4 ranks", "Ratio"], rows)


def models(folder: Path) -> dict[str, str]:
    def rows(report: Report) -> list[Row]:
        return [
            [name.split(": ")[1], *figures]
            for name, *figures in against_first(report, "", ["PyTorch", "NumPy"])
        ]

    def sent(figures: dict[str, float]) -> Row:
        return [f"{figures['messages sent']:.0f}", f"{number(figures['bytes sent'] / 1e3)} KB"]

    compared = ["Case", "Ours", "Baseline", "Its time", "Ratio"]
    whole = read_report(folder / "models.json")
    alone, sharded = (
        read_report(folder / f"model_memory_{ranks}.json").popitem()[1]["peak bytes"]
        for ranks in (1, 4)
    )
    return {
        "model operators": table(compared, rows(read_report(folder / "model_operators.json"))),
        "models": table(
            [*compared, "Messages", "Sent"],
            (row + sent(figures) for row, figures in zip(rows(whole), whole.values(), strict=True)),
        )
        + f"\n\nTraining 16 layers of 1024x1024 with Adam takes {mebibytes(alone)} on one rank."
        f" With `shard_parameters`, each of 4 takes {mebibytes(sharded)},"
        f" or {sharded / alone:.2f} of it.",
    }


def tables(folder: Path) -> dict[str, str]:
    main, files = read_report(folder / "main.json"), read_report(folder / "files.json")
    compiled = read_report(folder / "compile.json")
    compared = ["Case", "Ours", "Baseline", "Its time", "Ratio"]
    reads = against_first(files, "", ["plain read", "zarr-python", "xarray"])
    planning = main["halo planning, 65,536 ranks"]["one rank"]
    return models(folder) | {
        "machine": machine(),
        "moves by size": moves_by_size(main | read_report(folder / "sweep.json")),
        "headline steps": headline_steps(main),
        "headline compiled steps": headline_compiled_steps(compiled),
        "compiled steps": compiled_steps(compiled),
        "simulation": simulation(read_report(folder / "simulation.json"), compiled),
        "moves": moves(main),
        "moves with the path off": moves_with_path_off(read_report(folder / "path_off.json")),
        "stencils": table(compared, against_first(main, "heat|wave", ["plain MPI"]))
        + f"\n\nPlanning one rank's 3-D halo on a mesh of 65,536 ranks takes {duration(planning)}.",
        "operators": table(compared, operators(main)),
        "large samples": large_samples(main),
        "memory": memory(read_report(folder / "memory.json")),
        "training": table(compared, against_first(main, "FITS|U-Net", ["DDP"])),
        "files": table(
            [*compared, "A rank's peak memory beyond its shard"],
            ([*row, mebibytes(files[row[0]]["beyond shard"])] for row in reads),
        ),
    }


def main() -> None:
    made = tables(Path(sys.argv[1]))
    for page in map(Path, sys.argv[2:]):
        page.write_text(
            re.sub(
                r"<!-- (?!end)(.+?) -->\n(?s:.*?)<!-- end -->",
                lambda block: f"<!-- {block[1]} -->\n\n{made[block[1]]}\n\n<!-- end -->",
                page.read_text(),
            )
        )


if __name__ == "__main__":
    main()
