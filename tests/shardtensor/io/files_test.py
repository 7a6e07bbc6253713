import hashlib
import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, HEAT, IO, ProgramTest

PUBLIC = Path(os.environ.get("SHARDTENSOR_TEST_DATA", "")) / "zarr_public"
PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
OTHER_TOOLS = os.path.abspath("tests/shardtensor/io/other_tools.py")
VERSION_1 = os.path.abspath("tests/shardtensor/io/checkpoint_v1")
VERSION_2 = os.path.abspath("tests/shardtensor/io/checkpoint_v2")
VALUES = np.arange(5 * 6 * 7).reshape(5, 6, 7) - 100


class FilesTest(ProgramTest):
    def copy(self, rows, ranks, *options):
        (self.folder / "list").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
        self.succeed(IO, "copy", "list", *options, ranks=ranks)

    def other_tools(self, *paths):
        if not PYTHON.exists():
            self.skipTest("tools/test could not install zarr-python")
        return self.succeed(PYTHON, "-I", OTHER_TOOLS, *paths)

    def read_with_zarr_python(self, *paths):
        nodes = json.loads(self.other_tools(*paths))
        for index, node in enumerate(nodes):
            if (self.folder / f"{index}.npy").exists():
                node["values"] = np.load(self.folder / f"{index}.npy")
        return nodes

    def assert_same(self, got, expected):
        np.testing.assert_array_equal(
            got, expected.astype(expected.dtype.newbyteorder("=")), strict=True
        )

    def test_public_arrays_match_their_hashes(self):
        if not PUBLIC.exists():
            self.skipTest("it needs zarr_public in SHARDTENSOR_TEST_DATA")
        records = json.loads((PUBLIC / "expected.json").read_text())
        self.assertEqual(len(records), 154)
        for ranks in (1, 3):
            rows = [
                (PUBLIC / one["path"], one.get("member", ""), f"{ranks}-{index}.npy")
                for index, one in enumerate(records)
            ]
            self.copy(rows, ranks, "raw")
            for record, (path, _, name) in zip(records, rows, strict=True):
                array = np.load(self.folder / name)
                found = [
                    array.dtype.name,
                    list(array.shape),
                    hashlib.sha256(array.tobytes()).hexdigest(),
                ]
                self.assertEqual(found, [record["dtype"], record["shape"], record["sha256"]], path)

    def test_zarr_python_reads_what_is_saved(self):
        arrays = [VALUES.astype(code) for code in "?bBhHiIlLefdFD"] + [
            np.array(1.5),
            np.zeros((0, 3)),
        ]
        np.savez_compressed(self.folder / "in.npz", *arrays)
        names = [f"a{index}.zarr" for index in range(len(arrays))]
        self.copy([("in.npz", f"arr_{index}", name) for index, name in enumerate(names)], ranks=3)
        nodes = [node for node in self.read_with_zarr_python(*names) if "values" in node]
        for node, array in zip(nodes, arrays, strict=True):
            self.assert_same(node["values"], array)

    def test_convert_keeps_fill_values_and_names_of_dimensions(self):
        self.other_tools()
        for name, kept in [("v2.zarr", ("nan", ["y", "x"])), ("v3.zarr", ("-9", ["dim_0", "é"]))]:
            self.succeed(COMMAND, "convert", name, "out.zarr")
            (node,) = self.read_with_zarr_python("out.zarr/data")
            self.assertEqual((node["fill"], node["dimensions"]), kept)

    def test_hdf5_and_nested_shards_are_read(self):
        self.other_tools()
        codes = ["?", "i1", ">u2", "i8", "f2", ">f4", "f8", "c8", ">c16"]
        rows = [("in.h5", f"g/{code}", f"{code}.npy") for code in codes]
        self.copy([*rows, ("nested.zarr", "", "i2.npy")], ranks=3)
        for code in [*codes, "i2"]:
            self.assert_same(np.load(self.folder / f"{code}.npy"), VALUES.astype(code))

        self.succeed(COMMAND, "convert", "in.h5", "all.zarr", ranks=2)
        nodes = {node["name"]: node for node in self.read_with_zarr_python("all.zarr")}
        attributes = {
            "title": "é",
            "grid": [[1, 0], [0, 1]],
            "flag": True,
            "fixed": "ab",
            "n": 2**63,
        }
        self.assertEqual(nodes[""]["attributes"], attributes)
        self.assertEqual(
            (nodes["g/scalar"]["values"], nodes["g/scalar"]["attributes"]), (2.5, {"unit": "K"})
        )
        self.assert_same(nodes["g/>c16"]["values"], VALUES.astype("c16"))
        self.refuse(COMMAND, "convert", "in.h5", "all.zarr", saying=["all.zarr", "exists"])

        self.assertIn(
            "g/f2: float16 [5, 6, 7], 420 bytes, in chunks of [2, 4, 3]",
            self.succeed(COMMAND, "inspect", "in.h5"),
        )
        for member, cause in [
            ("text", "no dtype"),
            ("short", "16 bytes where 512"),
            ("bomb", "expands beyond"),
            ("raw", "leave the file"),
        ]:
            self.refuse(
                COMMAND,
                "convert",
                "odd.h5",
                "o.npy",
                "--member",
                member,
                saying=["odd.h5", member, cause],
            )
        self.succeed(COMMAND, "convert", "odd.h5", "o.npy", "--member=sparse")
        self.assertEqual(list(np.load(self.folder / "o.npy")), [1, 7, 7, 7])
        os.truncate(self.folder / "in.h5", 3000)
        self.refuse(COMMAND, "inspect", "in.h5", saying=["in.h5", "truncated"])

    def test_only_hdf5_compounds_that_are_complex_numbers_load(self):
        self.other_tools()
        self.copy([("pairs.h5", name, f"{name}.npy") for name in ("real imag", "Re Im")], ranks=2)
        for name in ("real imag", "Re Im"):
            self.assert_same(np.load(self.folder / f"{name}.npy"), np.arange(6.0).view(complex))
        for name in ("radius intensity", "rate index", "i r", "r i j"):
            fields = ", ".join(f'"{field}"' for field in name.split())
            self.refuse(COMMAND, "convert", "pairs.h5", "o.npy", "--member", name, saying=[fields])

    def flip_bit(self, name, within):
        content = bytearray((self.folder / name).read_bytes())
        content[content.index(within.tobytes())] ^= 1
        (self.folder / name).write_bytes(content)

    def test_a_flipped_bit_fails_an_hdf5_checksum_on_several_ranks(self):
        self.other_tools()
        self.flip_bit("summed.h5", np.int64(599))
        (self.folder / "list").write_text("summed.h5\tx\to.npy\n")
        self.refuse(IO, "copy", "list", saying=["summed.h5", "checksum"], ranks=3)

    def test_every_format_and_layout_gives_the_same_windows(self):
        self.other_tools()
        (text,) = {
            self.succeed(IO, "samples", path, kind)
            for kind in ("npz", "h5", "zarr")
            for path in ("each", f"stack.{kind}")
        }
        windows = np.array(text.split(), int).reshape(4, 3)
        np.testing.assert_array_equal(
            windows, 10 * np.arange(4)[:, None] + (windows[:, :1] + range(3)) % 10
        )

    def test_convert_goes_there_and_back(self):
        array = np.asfortranarray(np.random.default_rng(0).random((3001, 1500)).astype(">f8"))
        np.savez(self.folder / "in.npz", field=array, other=VALUES)
        self.refuse(COMMAND, "convert", "in.npz", "o.npy", saying=['"field", "other"', "member"])
        self.succeed(
            COMMAND, "convert", "in.npz", "o.zarr", "--member=field", "--chunks=999x64", ranks=3
        )
        self.assertIn(
            "chunks of [999, 64] (Zarr v3, bytes, zstd, crc32c)",
            self.succeed(COMMAND, "inspect", "o.zarr"),
        )
        self.succeed(COMMAND, "convert", "o.zarr", "o.zarr", "--zstd-level=0")
        self.succeed(COMMAND, "convert", "o.zarr", "o.npy", ranks=2)
        self.assert_same(np.load(self.folder / "o.npy"), array)
        with open(self.folder / "in.npz", "r+b") as archive:
            archive.seek(5000)
            archive.write(b"flipped")
        self.refuse(
            COMMAND, "convert", "in.npz", "o.npy", "--member=field", saying=["CRC"], ranks=3
        )

    def test_damaged_numpy_files_are_named(self):
        np.save(self.folder / "short.npy", VALUES)
        os.truncate(self.folder / "short.npy", 500)
        np.savez(self.folder / "flipped.npz", VALUES)
        archive = bytearray((self.folder / "flipped.npz").read_bytes())
        (self.folder / "short.npz").write_bytes(archive[:500])
        archive[500] ^= 1
        (self.folder / "flipped.npz").write_bytes(archive)
        (self.folder / "text.npy").write_text("1, 2")
        os.mkfifo(self.folder / "pipe.npy")
        causes = {
            "short.npy": "truncated",
            "short.npz": "truncated",
            "flipped.npz": "CRC",
            "text.npy": "no known format",
            "pipe.npy": "regular file",
        }
        for name, cause in causes.items():
            self.refuse(COMMAND, "convert", name, "o.zarr", saying=[name, cause])
        self.assertEqual(sorted(os.listdir(self.folder)), sorted(causes))

    def test_heat_resumes_on_other_ranks_with_the_same_bits(self):
        words = [HEAT, "--size=50", "--steps=70"]
        self.succeed(*words, "--output=unbroken.npy")
        self.succeed(*words, "--steps=33", "--checkpoint=run", "--save-every=10", ranks=4)
        self.assertIn("after step 33", self.succeed(*words, "--checkpoint=run", ranks=3))
        self.assertEqual(
            (self.folder / "heat.npy").read_bytes(), (self.folder / "unbroken.npy").read_bytes()
        )
        self.refuse(*words, "--steps=5", "--checkpoint=run", saying=["step 70"])
        nodes = {node["name"]: node for node in self.read_with_zarr_python("run")}
        self.assertEqual(nodes["step"]["values"], 70)
        self.assert_same(nodes["u"]["values"], np.load(self.folder / "heat.npy"))

    def test_a_version_1_checkpoint_opens(self):
        """The fixture is from `heat --size 8 --steps 3`, which checks against the exact result."""
        shutil.copytree(VERSION_1, self.folder / "run")
        self.succeed(COMMAND, "convert", "run/u", "u.npy", ranks=2)
        stored = (self.folder / "run/u/c/0/0").read_bytes()[:-4]
        self.assertEqual(np.load(self.folder / "u.npy").tobytes(), stored)
        shutil.copytree(self.folder / "run/u", self.folder / "u.zarr")
        (self.folder / "u.zarr/c/0/0").unlink()
        self.refuse(COMMAND, "convert", "u.zarr", "u.npy", saying=["missing the chunk c/0/0"])
        self.assertIn("after step 3", self.succeed(HEAT, "--steps=9", "--checkpoint=run", ranks=2))
        self.assertEqual(np.load(self.folder / "heat.npy").shape, (8, 8))

    def test_a_version_2_checkpoint_opens_also_from_a_zip_archive(self):
        """Two ranks saved the fixture, in which "step" is an array and the rest are packed."""
        expected = {f"m.{n} int32 [{n} {n}]" for n in range(257)}
        expected |= {"m.half bfloat16 [1.5 1.5]", "m.z complex128 [1.+2.j 1.+2.j]", "step int64 7"}
        shutil.copytree(VERSION_2, self.folder / "run")
        self.assertEqual(set(self.succeed(IO, "list", "run", ranks=3).splitlines()), expected)
        archive = shutil.make_archive(self.folder / "run", "zip", self.folder, "run")
        self.succeed(COMMAND, "convert", archive, "--member=m.9", "9.npy")
        self.assert_same(np.load(self.folder / "9.npy"), np.array([9, 9], np.int32))

    def test_a_save_that_nobody_waits_for_is_published_when_the_program_ends(self):
        for how, ranks in [("return", 2), ("exit", 2), ("static", 3), ("fork", 0)]:
            self.succeed(IO, "leave_pending", how, how, ranks=ranks)
            self.assertEqual(self.succeed(IO, "check", how), "1\n")
        self.refuse(IO, "leave_pending", "blocked", "run", saying=["run", "not a checkpoint"])

    def test_a_mount_point_is_refused_before_anything_is_written(self):
        if self.launch("unshare", "--map-root-user", "--mount", "true").returncode:
            self.skipTest("namespaces are not allowed here")
        np.save(self.folder / "in.npy", VALUES)
        (self.folder / "out.npy").touch()
        (self.folder / "run").mkdir()
        for source, target, words in [
            ("in.npy", "out.npy", [COMMAND, "convert", "in.npy", "out.npy"]),
            ("in.npy", "out.npy", [HEAT, "--size=8", "--steps=1", "--output=out.npy"]),
            ("run", "run", [IO, "leave_pending", "return", "run"]),
        ]:
            script = f'mount --bind {source} {target} && exec "$@"'
            mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
            self.refuse(*mounted, *words, saying=[target, "is a mount point"])
        self.assertEqual(sorted(os.listdir(self.folder)), ["in.npy", "out.npy", "run"])

    def test_fifty_kills_lose_nothing(self):
        moments = random.Random(0)
        for _ in range(50):
            with subprocess.Popen(
                [IO, "keep_saving", "run"], cwd=self.folder, stdout=subprocess.PIPE
            ) as saver:
                published = [saver.stdout.readline()]
                time.sleep(moments.uniform(0, 0.06))
                saver.kill()
                published += saver.stdout.readlines()
            self.assertIn(int(self.succeed(IO, "check", "run")) - int(published[-1]), (0, 1))
        self.assertLessEqual(set(os.listdir(self.folder)), {"run", ".run.part"})
