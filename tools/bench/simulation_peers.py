"""Adds a peer's figures to a report of simulation_bench, or prints the report's ratios.

simulation_peers.py REPORT COMMAND... runs the command with the names of all cases as further
arguments. For each case that it knows, and each way in which it does that work, the command prints
the case, the peer's name, the seconds and the checksum, on one line with tabs between them.

simulation_peers.py REPORT prints the ratios.
"""

import subprocess
import sys

from report import add_figures, read_report

CHECKSUM_TOLERANCE = 1e-9
# Each target is for the cases whose names start with the first text, beside the given peer.
TARGETS = [
    ("cg, 7-point, 128^3", "matrix-free PETSc", 0.6),
    ("sparse product", "PETSc", 1.0),
]


def time_peer(report: str, command: list[str]) -> None:
    cases = read_report(report)
    printed = subprocess.run([*command, *cases], stdout=subprocess.PIPE, text=True, check=True)
    for line in printed.stdout.splitlines():
        name, peer, seconds, checksum = line.split("\t")
        ours = cases[name]["checksum"]
        if not abs(float(checksum) - ours) <= CHECKSUM_TOLERANCE * abs(ours):
            sys.exit(f"{name}: {peer} has the checksum {checksum}, and we have {ours}")
        add_figures(report, name, {peer: float(seconds)})


def compare(report: str) -> None:
    print()
    for name, figures in read_report(report).items():
        ours = figures.pop("ours")
        figures.pop("checksum", None)
        print(f"{name}: {ours * 1e3:.4g} ms")
        for peer, seconds in figures.items():
            ratio = ours / seconds
            line = f"  {peer:21} {seconds * 1e3:8.4g} ms   ours over it {ratio:5.2f}"
            for start, beside, target in TARGETS:
                if name.startswith(start) and peer == beside:
                    line += f"   target {target} {'met' if ratio <= target else 'MISSED'}"
            print(line)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        time_peer(sys.argv[1], sys.argv[2:])
    else:
        compare(sys.argv[1])
