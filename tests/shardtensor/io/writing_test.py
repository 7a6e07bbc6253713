"""Reads data sets and series with xarray, zarr-python and VTK."""

import os
import pickle
import random
import re
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support.programs import (
    CAVITY,
    COMMAND,
    GRAY_SCOTT,
    HEAT,
    PARTICLES,
    SERIES,
    TAYLOR_GREEN,
    ProgramTest,
    finish,
)

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor"
TOOLS = {
    "xarray": (CACHE / "formats", os.path.abspath("tests/shardtensor/io/series_xarray_tools.py")),
    "VTK": (CACHE / "vtk", os.path.abspath("tests/shardtensor/io/series_vtk_tools.py")),
}
ODD = "a \"b\" <c> & 'd'/é温"
ODD_KEY = ODD.replace("/", "%2F")
PLANE = 'plane <&"é>'
ATTRIBUTES = {
    ODD: ODD,
    "count": 3,
    "flag": True,
    "huge": 2**64 - 1,
    "lines": "1\n2\t]]>",
    "names": ["x", ODD],
    "range": [0.1, 2.0],
    "rows": [[1, 2], [3, 4]],
}


def counting(*shape, start=0, dtype="f8"):
    return (np.arange(np.prod(shape)).reshape(shape) + start).astype(dtype)


def over_time(*shape, dtype="f8"):
    return np.stack([counting(*shape, start=1000 * step, dtype=dtype) for step in range(3)])


def array_of(found):
    return np.array(found["items"], found["dtype"]).reshape(found["shape"])


def x_fastest(values, ndim):
    """Gives VTK's order for a field whose dimensions are x, y and z, and then components."""
    values = np.moveaxis(values, range(ndim), range(ndim)[::-1])
    return values.reshape(np.prod(values.shape[:ndim]), *([-1] if values.ndim > ndim else []))


def in_3d(vectors):
    return np.pad(vectors, [(0, 0), (0, 1)])


class WritingTest(ProgramTest):
    def run_tool(self, tool, *words):
        prefix, script = TOOLS[tool]
        if not (prefix / "bin/python").exists():
            self.skipTest(f"tools/test could not install {tool}")
        self.succeed(prefix / "bin/python", "-I", "-X", "utf8", script, *words)

    def read(self, tool, paths):
        self.run_tool(tool, "read", *paths)
        return pickle.loads((self.folder / "found.pickle").read_bytes())

    def same(self, found, expected, dims=None):
        np.testing.assert_array_equal(array_of(found), expected, strict=True)
        if dims is not None:
            self.assertEqual(found["dims"], dims)

    def check_data_sets(self, found):
        u = counting(4, 5)
        self.same(found["plain.zarr"]["variables"]["data"], u, ("dim_0", "dim_1"))
        self.same(found["plain.zarr"]["own"]["data"], u)

        lone = found["lone.zarr"]["variables"]
        self.assertEqual(found["lone.zarr"]["coords"], {ODD_KEY, "height"})
        self.same(lone["data"], u, ("y", ODD_KEY))
        self.same(lone["height"], u + 100, ("y", ODD_KEY))
        self.same(lone[ODD_KEY], counting(5, start=10))
        self.assertEqual(
            (lone["data"]["attrs"], lone[ODD_KEY]["attrs"]), (ATTRIBUTES, {"units": "m"})
        )

        several = found["several.zarr"]["variables"]
        self.assertEqual(repr(found["several.zarr"]["attrs"]), repr(ATTRIBUTES))
        self.same(several[ODD_KEY], u, ("dim_0", "dim_1"))
        self.same(several["%2E.%2Fup"], counting(4, 2, dtype="f4"), ("dim_0", "dim_1_2"))
        self.same(several["gaps"], np.where(u == 7, np.nan, u))
        self.same(several["none"], counting(0), ("dim_0_0",))
        self.same(several["total"], u.sum(), ())

        grown = found["grown.zarr"]
        self.assertEqual((grown["coords"], grown["attrs"]), ({"x"}, {"n": 1}))
        self.same(grown["variables"]["u"], 2 * u, ("y", "x"))
        self.same(grown["variables"]["w"], counting(4, 7), ("dim_0", "dim_1_7"))
        self.same(found["grown.zarr::inner"]["variables"]["p"], u)
        theirs = found["theirs.zarr"]
        self.same(theirs["variables"]["added"], u, ("y", "x"))
        self.assertEqual(
            (theirs["variables"]["x"]["items"], theirs["attrs"]), (list("abcde"), {"by": "xarray"})
        )

    def check_zarr_series(self, found):
        line = found["line.zarr"]["variables"]
        self.same(line["time"], np.array([0, 0.5, 1]))
        self.same(line["n"], over_time(5, dtype="i8"), ("time", "dim_0"))
        self.same(line["c"], over_time(4, dtype="f2"), ("time", "dim_0_cell"))
        self.same(line["dim_0"], np.linspace(-1, 1, 5))
        self.same(line["dim_0_cell"], np.linspace(-0.75, 0.75, 4))

        plane = found[f"{PLANE}.zarr"]["variables"]
        self.assertEqual(found[f"{PLANE}.zarr"]["attrs"], ATTRIBUTES)
        self.assertEqual(
            plane["time"]["items"], ["2000-01-01T00", "2000-01-01T12", "2000-01-02T00"]
        )
        self.assertEqual(plane[ODD_KEY]["attrs"], {"units": ODD})
        self.same(plane[ODD_KEY], over_time(4, 7), ("time", "y", "x"))
        self.same(plane["p"], over_time(3, 6, dtype="i2"), ("time", "y_cell", "x_cell"))
        self.same(plane["wind"], over_time(4, 7, 2, dtype="f4"), ("time", "y", "x", "dim_2"))
        self.same(plane["total"], over_time(4, 7).sum((1, 2)), ("time",))
        self.same(plane["y"], np.array([10.0, 12, 14, 16]))
        self.same(found[f"{PLANE}.zarr"]["own"]["odd"], np.stack([counting(4, 7) > 9] * 3))
        self.same(found["box.zarr"]["variables"]["stress"], over_time(2, 3, 4, 3, 3))
        self.same(found["sheet.zarr"]["variables"]["u"], over_time(1, 6))
        self.same(
            found["swarm.zarr"]["variables"]["position"],
            over_time(7, 2),
            ("time", "particle", "dim_1"),
        )

    def check_vtk_step(self, found, step):
        line, plane, box, sheet, swarm = (
            found[f"{name}.pvd"][step] for name in ("line", PLANE, "box", "sheet", "swarm")
        )
        self.assertEqual({one["time"] for one in (line, plane, box, sheet, swarm)}, {step / 2})
        self.assertEqual(line["grid"], ((5, 1, 1), (-1, 0, 0), (0.5, 1, 1)))
        self.same(line["nodes"]["n"], over_time(5, dtype="i8")[step])
        self.same(line["cells"]["c"], over_time(4, dtype="f4")[step])

        u = over_time(4, 7)[step]
        self.assertEqual(plane["grid"], ((7, 4, 1), (20, 10, 0), (0.1, 2, 1)))
        self.same(plane["nodes"][ODD], u.ravel())
        self.same(plane["nodes"]["odd"], (counting(28) > 9).astype("u1"))
        self.same(plane["nodes"]["wind"], in_3d(over_time(28, 2, dtype="f4")[step]))
        self.same(plane["cells"]["p"], over_time(18, dtype="i2")[step])
        fields = {
            name: one["items"] if isinstance(one, dict) else one
            for name, one in plane["fields"].items()
        }
        expected = {name: np.ravel(value).tolist() for name, value in ATTRIBUTES.items()}
        expected |= {
            "total": [u.sum()],
            f"{ODD}:units": [ODD],
            "time:units": ["days since 2000-01-01"],
        }
        self.assertEqual(fields, expected)

        self.assertEqual(box["grid"], ((3, 4, 5), (0, 0, 0), (1, 2, 3)))
        self.same(box["nodes"]["velocity"], x_fastest(over_time(3, 4, 5, 3)[step], 3))
        self.same(box["cells"]["stress"], x_fastest(over_time(2, 3, 4, 3, 3)[step], 3))
        self.assertEqual(sheet["grid"][0], (1, 6, 1))
        self.same(sheet["nodes"]["u"], over_time(6)[step])

        count = (7, 0, 2)[step]
        self.assertEqual(swarm["vertices"], (count, list(range(count))))
        self.same(swarm["points"], in_3d(over_time(count, 2)[step]))
        self.same(swarm["nodes"]["id"], over_time(count, dtype="i8")[step])
        self.same(swarm["nodes"][ODD], over_time(count, 3, dtype="u4")[step])

    def test_other_tools_read_what_one_and_three_ranks_write(self):
        self.run_tool("xarray", "write", "1/theirs.zarr", "3/theirs.zarr")
        for ranks in (1, 3):
            self.succeed(SERIES, "samples", ranks, ranks=ranks)
        self.succeed(SERIES, "blocks", ".")
        paths = [str(path.relative_to(self.folder)) for path in self.folder.glob("[13]/*")]
        self.assertEqual([path for path in paths if path.endswith(".part")], [])
        groups = [path for path in paths if path.endswith(".zarr")]
        found = self.read("xarray", [*groups, "1/grown.zarr::inner", "3/grown.zarr::inner"])
        found |= self.read(
            "VTK", ["blocks.pvd", *(path for path in paths if path.endswith(".pvd"))]
        )
        for ranks in "13":
            own = {path[2:]: value for path, value in found.items() if path[0] == ranks}
            self.check_data_sets(own)
            self.check_zarr_series(own)
            for step in range(3):
                self.check_vtk_step(own, step)
        self.assertEqual([step["pieces"] for step in found["3/box.pvd"]], [2, 2, 2])
        (blocks,) = found["blocks.pvd"]
        self.assertEqual(blocks["pieces"], 6)
        for name in "nr":
            self.same(blocks["nodes"][name], x_fastest(counting(6, 8, dtype="i8"), 2))
        self.same(blocks["cells"]["c"], x_fastest(counting(5, 7, dtype="i8"), 2))

    def check_appended(self, path, found, rows=6):
        """Checks the values of a series from `series_program append`, and returns its length."""
        if path.endswith(".pvd"):
            for number, step in enumerate(found):
                self.assertEqual(step["time"], number)
                self.same(step["nodes"]["u"], x_fastest(counting(rows, 8, start=number), 2))
                self.same(step["nodes"]["v"], x_fastest(counting(rows, 8, start=-number), 2))
            return len(found)
        for arrays in (found["variables"], found["own"]):
            self.same(arrays["time"], counting(arrays["time"]["shape"][0]))
            for name, sign in [("u", 1), ("v", -1)]:
                times = counting(arrays[name]["shape"][0], 1, 1)
                self.same(arrays[name], counting(rows, 8) + sign * times)
        return found["variables"]["time"]["shape"][0]

    def lengths_of(self, paths, rows=6):
        found = self.read("xarray", [path for path in paths if path.endswith(".zarr")])
        found |= self.read("VTK", [path for path in paths if path.endswith(".pvd")])
        return {path: self.check_appended(path, found[path], rows) for path in paths}

    def test_thirty_kills_lose_no_finished_step(self):
        moments = random.Random(0)
        finished = {}
        (self.folder / "live").mkdir()
        for turn in range(30):
            # Each run goes on with what the last has left, and drops some steps to keep it short.
            how = ["", "background", "1"][turn % 3]
            for name in ("run.zarr", "run.pvd"):
                words = [SERIES, "append", f"live/{name}", str(3 - turn % 2), "1000000", how]
                with subprocess.Popen(words, cwd=self.folder, stdout=subprocess.PIPE) as writer:
                    started = time.monotonic()
                    printed = [writer.stdout.readline(), writer.stdout.readline()]
                    # The kill comes at any moment of a step, however fast the disk is.
                    time.sleep(moments.uniform(0, min((time.monotonic() - started) / 4, 0.02)))
                    writer.kill()
                    printed += writer.stdout.readlines()
                finished[f"{turn}/{name}"] = int(printed[-1]) + 1
            shutil.copytree(self.folder / "live", self.folder / str(turn))
        for path, length in self.lengths_of(list(finished)).items():
            self.assertIn(length - finished[path], (0, 1), path)
            if path.endswith(".zarr"):
                listing = self.succeed(COMMAND, "inspect", path)
                self.assertEqual(re.findall(r"float64 \[(\d+)", listing), [str(length)] * 3, path)

    def test_a_step_makes_no_more_system_calls_in_a_long_series(self):
        if not shutil.which("strace") or self.launch("strace", "true").returncode:
            self.skipTest("strace cannot run here")
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%file,%desc", "-o", "log"]
        for name in ("run.zarr", "run.pvd"):
            self.succeed(*strace, SERIES, "append", name, 1, 28)
            steps = (self.folder / "log").read_text(errors="replace").split('"step:')[1:]
            early, late = (Counter(re.findall(r"^\d+ +(\w+)\(", steps[n], re.M)) for n in (10, 26))
            self.assertEqual(late, early)
            self.assertGreater(early["fsync"], 0)
            early, late = (
                sum(map(int, re.findall(r"p(?:read|write)64.* = (\d+)$", steps[n], re.M)))
                for n in (10, 26)
            )
            self.assertLess(0, late)
            self.assertLess(late, 1.02 * early)

    def test_a_full_disk_fails_on_all_ranks_and_the_series_goes_on_once_there_is_room(self):
        unshare = ["unshare", "--map-root-user", "--mount"]
        (self.folder / "disk").mkdir()
        if self.launch(*unshare, "mount", "-t", "tmpfs", "none", "disk").returncode:
            self.skipTest("namespaces are not allowed here")
        script = (
            "mount -t tmpfs -o size=600k none disk && head -c 200k /dev/zero >disk/ballast && "
            '"$@" && cp -r disk/* .'
        )
        failed = {}
        for name in ("run.zarr", "run.pvd"):
            output = self.succeed(
                *unshare, "sh", "-c", script, "sh", SERIES, "fill", f"disk/{name}"
            )
            times = re.findall(rf'append: "disk/{name}", at time (\d+), .*No space left', output)
            self.assertEqual(times, times[:1] * 3, output)
            failed[name] = int(times[0]) + 1
        self.assertEqual(self.lengths_of(list(failed), rows=600), failed)

    def test_a_second_job_is_refused_and_exit_commits_the_last_step(self):
        for name in ("run.zarr", "run.pvd"):
            first = self.start(SERIES, "append", name, 1, 1000000)
            first.stdout.readline()
            self.refuse(SERIES, "append", name, 3, 1, "overwrite", saying=[name, "being written"])
            first.kill()
            finish(first)
        self.succeed(SERIES, "exit", "left.zarr", ranks=2)
        self.assertIn("u: float64 [1, 6, 8]", self.succeed(COMMAND, "inspect", "left.zarr"))

    def test_the_examples_write_series_and_heat_resumes_its_own(self):
        heat = [HEAT, "--size=13", "--series-every=10"]
        self.succeed(*heat, "--steps=50", "--series=unbroken.zarr")
        for ending in ("zarr", "pvd"):
            words = [*heat, f"--series=heat.{ending}", "--checkpoint=run"]
            self.succeed(*words, "--steps=20")
            # A job that is killed leaves a series that is ahead of its checkpoint.
            shutil.copytree(self.folder / "run", self.folder / "earlier")
            self.succeed(*words, "--steps=45")
            shutil.rmtree(self.folder / "run")
            self.refuse(*words, "--steps=50", saying=["already has 6 steps"])
            (self.folder / "earlier").rename(self.folder / "run")
            self.assertIn("after step 20", self.succeed(*words, "--steps=50", ranks=3))
            shutil.rmtree(self.folder / "run")
        self.succeed(
            PARTICLES, "--count=50", "--steps=30", "--output=p.npy", "--series=p.pvd", ranks=3
        )
        self.succeed(CAVITY, "--size=8", "--duration=2.5", "--series=cavity.pvd", ranks=2)
        self.succeed(TAYLOR_GREEN, "--size=8", "--steps=2", "--series=vortex.zarr", ranks=3)
        self.succeed(GRAY_SCOTT, "--size=16", "--steps=150", "--iterations=0", "--series=g.zarr")
        found = self.read("xarray", ["unbroken.zarr", "heat.zarr", "vortex.zarr", "g.zarr"])
        found |= self.read("VTK", ["heat.pvd", "p.pvd", "cavity.pvd"])

        self.assertEqual(found["heat.zarr"], found["unbroken.zarr"])
        u = array_of(found["heat.zarr"]["variables"]["u"])
        np.testing.assert_array_equal(u[-1], np.load(self.folder / "heat.npy"))
        self.assertEqual([step["time"] for step in found["heat.pvd"]], [0, 10, 20, 30, 40, 50])
        for step, expected in zip(found["heat.pvd"], u, strict=True):
            self.same(step["nodes"]["u"], expected.ravel())

        self.assertEqual([step["time"] for step in found["p.pvd"]], [0, 1, 1.5])
        last = found["p.pvd"][-1]
        self.same(
            last["points"], in_3d(np.load(self.folder / "p.npy"))[last["nodes"]["id"]["items"]]
        )

        last, faces = found["cavity.pvd"][-1], np.load(self.folder / "cavity.npy")
        np.testing.assert_allclose([step["time"] for step in found["cavity.pvd"]], [1.8, 2.502])
        self.assertEqual(last["grid"], ((9, 9, 1), (0, 0, 0), (1 / 8, 1 / 8, 1)))
        np.testing.assert_array_equal(
            array_of(last["cells"]["velocity"])[:, 0], 0.5 * (faces[:, 1:] + faces[:, :-1]).ravel()
        )

        vortex = found["vortex.zarr"]["variables"]
        x, y, z = np.meshgrid(*(array_of(vortex[name]) for name in "xyz"), indexing="ij")
        np.testing.assert_allclose(
            array_of(vortex["velocity"])[0, ..., 0], np.sin(x) * np.cos(y) * np.cos(z), atol=1e-14
        )

        pattern = found["g.zarr"]["variables"]
        self.assertEqual(pattern["time"]["items"], [0, 100, 150])
        np.testing.assert_array_equal(
            array_of(pattern["v"])[-1], np.load(self.folder / "gray_scott.npy")
        )
