"""Reads and extends a report of `shardtensor bench`, which gives each case's figures by name."""

import json
from pathlib import Path

Report = dict[str, dict[str, float]]


def read_report(path: str | Path) -> Report:
    report: Report = json.loads(Path(path).read_text())
    return report


def add_figures(path: str | Path, case: str, figures: dict[str, float]) -> None:
    report = read_report(path)
    report.setdefault(case, {}).update(figures)
    Path(path).write_text(json.dumps(report, indent=1))
