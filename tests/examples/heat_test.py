import os
import pty
import struct
import subprocess

import numpy as np

from tests.support.programs import HEAT, LAUNCH, ProgramTest


def diffuse(u, steps):
    for _ in range(steps):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u = u + 0.2 * (around - 4 * u)
    return u


class HeatTest(ProgramTest):
    def test_every_rank_count_and_backend_gives_numpys_bits(self):
        start = np.random.default_rng(1).normal(size=(37, 23))
        np.save(self.folder / "u.npy", start)
        for ranks in (1, 2, 4, 6):
            for backend in ("gloo", "mpi"):
                with self.subTest(ranks=ranks, backend=backend):
                    name = f"{backend}{ranks}.npy"
                    options = ["--input", "u.npy", "--steps", 30, "--backend", backend]
                    self.succeed(HEAT, *options, "--output", name, ranks=ranks)
                    got = np.load(self.folder / name)
                    self.assertEqual(got.tobytes(), diffuse(start, 30).tobytes())

    def test_built_in_field_is_checked_and_drawn(self):
        self.succeed(HEAT, "--size=50", "--steps=0", "--output=start.npy")
        printed = self.succeed(HEAT, "--size=50", "--steps=40", ranks=3)
        self.assertLess(float(printed.split("exact solution:")[1]), 1e-13)
        expected = diffuse(np.load(self.folder / "start.npy"), 40)
        np.testing.assert_array_equal(np.load(self.folder / "heat.npy"), expected)
        picture = (self.folder / "heat.png").read_bytes()
        self.assertEqual((picture[1:4], struct.unpack(">II", picture[16:24])), (b"PNG", (50, 50)))

    def test_field_smaller_than_the_mesh_and_of_another_type(self):
        start = np.asfortranarray([[3, -1, 4]], dtype=">i2")
        np.save(self.folder / "a b;'c.npy", start)
        self.succeed(HEAT, "--input", "a b;'c.npy", "--steps", 5, ranks=4)
        np.testing.assert_array_equal(np.load(self.folder / "heat.npy"), diffuse(start * 1.0, 5))

    def test_progress_shows_on_a_terminal_only(self):
        self.assertEqual(self.launch(HEAT, "--size=8", "--steps=9", ranks=2).stderr, "")
        try:
            screen, terminal = pty.openpty()
        except OSError as error:
            self.skipTest(f"no terminal to be had: {error}")
        words = [LAUNCH, "2", HEAT, "--size=8", "--steps=9"]
        subprocess.run(
            words, cwd=self.folder, stdout=terminal, stderr=terminal, timeout=100, check=True
        )
        self.assertIn(b"step 9 of 9", os.read(screen, 1 << 16))

    def test_bad_input_is_one_clear_error(self):
        np.save(self.folder / "cube.npy", np.zeros((2, 2, 2)))
        for words, saying in [
            (["--input", "absent.npy"], ["absent.npy", "No such file"]),
            (["--input", "cube.npy"], ["[2, 2, 2]", "2-D"]),
            (["--backend", "tcp"], ["tcp", "gloo"]),
            (["--size", "0"], ["--size 0"]),
            (["--steps", "-3"], ["--steps", "-3"]),
            (["--output", "u.png"], ["u.png", ".npy"]),
            (["--stepz", "3"], ["--stepz", "--help"]),
            (["--size", "8", "--output", "nowhere/u.npy"], ["nowhere/u.npy"]),
        ]:
            with self.subTest(words=words):
                self.assertEqual(
                    self.refuse(HEAT, *words, ranks=2, saying=saying).count("error:"), 1
                )
