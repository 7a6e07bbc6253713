"""Draws the medians of reports of `shardtensor bench --sweep`: chart.py REPORT... >chart.svg"""

import json
import math
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

MOVES = ["S0 to S1", "S0 to R", "P to R", "P to S0"]
# By where the input is: its label and its line.
INPUTS = {
    "pooled": ("input from our pool", 'stroke="#1f62b4"'),
    "borrowed": ("input borrowed from the host", 'stroke="#c8570a" stroke-dasharray="5 3"'),
}
SIZE_TICKS = {10: "1 KiB", 15: "32 KiB", 20: "1 MiB", 25: "32 MiB", 30: "1 GiB"}
LOWEST, HIGHEST = -5, 1  # Of log2(ratio).
WIDTH, HEIGHT = 330, 180  # Of a panel.
LEFT, TOP, GAP = 55, 75, 65

# By move and input, then by log2(bytes): our time over plain MPI's.
Curves = dict[tuple[str, str], dict[float, list[float]]]


def read_curves(reports: list[str]) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for name, times in json.loads(Path(report).read_text()).items():
            if case := re.fullmatch(r"(\w+), ([\w ]+), (\d+)x\d+ float32", name):
                size = math.log2(4 * int(case[3]) ** 2)
                curves[case[2], case[1]][size].append(times["ours on Gloo"] / times["plain MPI"])
    return curves


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def line(points: list[tuple[float, float]], style: str) -> str:
    path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" {style}/>'


def panel(move: str, curves: Curves, left: int, top: int) -> list[str]:
    largest = max(size for curve in curves.values() for size in curve)

    def x(size: float) -> float:
        return left + WIDTH * (size - min(SIZE_TICKS)) / (largest - min(SIZE_TICKS))

    def y(level: float) -> float:
        return top + HEIGHT * (HIGHEST - level) / (HIGHEST - LOWEST)

    parts = [text(left + WIDTH / 2, top - 10, move)]
    for level in range(LOWEST, HIGHEST + 1):
        style = 'stroke="#000"' if level == 0 else 'stroke="#ddd"'
        parts.append(line([(left, y(level)), (left + WIDTH, y(level))], style))
        label = str(2**level) if level >= 0 else f"1/{2**-level}"
        parts.append(text(left - 8, y(level) + 4, label, "end"))
    ticks = {size: label for size, label in SIZE_TICKS.items() if size <= largest}
    parts += [text(x(size), top + HEIGHT + 18, label) for size, label in ticks.items()]
    for source, (_, style) in INPUTS.items():
        points = [
            (x(size), y(math.log2(statistics.median(ratios))))
            for size, ratios in sorted(curves[move, source].items())
        ]
        parts.append(line(points, f'stroke-width="2" {style}'))
    return parts


def chart(curves: Curves) -> str:
    width, height = LEFT + 2 * WIDTH + GAP + 30, TOP + 2 * HEIGHT + GAP + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(LEFT, 20, "Our time over plain MPI's, by the matrix's size. Below 1 we win.", "start"),
    ]
    for index, (label, style) in enumerate(INPUTS.values()):
        left = LEFT + 200 * index
        parts.append(line([(left, 38), (left + 30, 38)], f'stroke-width="2" {style}'))
        parts.append(text(left + 38, 42, label, "start"))
    for index, move in enumerate(MOVES):
        row, column = divmod(index, 2)
        parts += panel(move, curves, LEFT + column * (WIDTH + GAP), TOP + row * (HEIGHT + GAP))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    measured = read_curves(sys.argv[1:])
    if not measured:
        sys.exit("chart.py: name at least one report of `shardtensor bench --sweep --report FILE`")
    print(chart(measured))
