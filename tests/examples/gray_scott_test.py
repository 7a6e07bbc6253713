import re

import numpy as np

from tests.support.programs import GRAY_SCOTT, ProgramTest


def initial_fields(size):
    y, x = np.mgrid[:size, :size]
    patches = np.cos(0.15 * y + np.sin(0.05 * x)) + np.cos(0.17 * x + np.sin(0.07 * y)) > 1.5
    return 1 - 0.5 * patches, 0.25 * patches


def laplacian(field):
    return sum(np.roll(field, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * field


def advance(u, v, feed, kill, steps):
    for _ in range(steps):
        reaction = u * v * v
        u, v = (
            u + 0.16 * laplacian(u) - reaction + feed * (1 - u),
            v + 0.08 * laplacian(v) + reaction - (feed + kill) * v,
        )
    return u, v


class GrayScottTest(ProgramTest):
    def recovered(self, *options, ranks):
        report = self.succeed(GRAY_SCOTT, *options, ranks=ranks)
        rates = re.search(r"recovered feed (\S+) and kill (\S+);", report).groups()
        return [float(rate) for rate in rates]

    def test_it_draws_numpys_pattern_and_recovers_the_rates(self):
        options = ["--size=29", "--steps=200", "--window=5", "--feed=0.04", "--kill=0.062"]
        rates = self.recovered(*options, "--backend=mpi", ranks=2)
        np.testing.assert_allclose(rates, [0.04, 0.062], atol=1e-5)
        _, v = advance(*initial_fields(29), 0.04, 0.062, 200)
        np.testing.assert_allclose(np.load(self.folder / "gray_scott.npy"), v, atol=1e-12)
        self.assertEqual((self.folder / "gray_scott.png").read_bytes()[:4], b"\x89PNG")

    def test_uneven_and_empty_shards_give_the_one_rank_answer(self):
        options = ["--size=4", "--steps=7", "--window=3", "--iterations=4"]
        alone = self.recovered(*options, ranks=0)
        field = np.load(self.folder / "gray_scott.npy")
        for ranks in (3, 6):
            np.testing.assert_allclose(self.recovered(*options, ranks=ranks), alone, atol=2e-6)
            np.testing.assert_array_equal(np.load(self.folder / "gray_scott.npy"), field)

    def test_it_refuses_bad_options(self):
        self.refuse(GRAY_SCOTT, "--window=0", saying=["--window", "1 or more"])
        self.refuse(GRAY_SCOTT, "--feed=-1", saying=["-1", "0 to 0.2"])
