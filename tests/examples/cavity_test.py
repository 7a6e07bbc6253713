import re

import numpy as np

from tests.support.programs import CAVITY, ProgramTest

# These are heights and x velocities on the centre line at a Reynolds number of 100, from table I of
# U. Ghia, K. N. Ghia and C. T. Shin, Journal of Computational Physics 48 (1982), 387-411.
PUBLISHED = {
    0.0547: -0.03717,
    0.0625: -0.04192,
    0.0703: -0.04775,
    0.1016: -0.06434,
    0.1719: -0.10150,
    0.2813: -0.15662,
    0.4531: -0.21090,
    0.5000: -0.20581,
    0.6172: -0.13641,
    0.7344: 0.00332,
    0.8516: 0.23151,
    0.9531: 0.68717,
    0.9609: 0.73722,
    0.9688: 0.78871,
    0.9766: 0.84123,
}


def assert_meets_the_table(u):
    size = len(u)
    heights = (np.arange(size) + 0.5) / size
    on_centre_line = np.interp(list(PUBLISHED), heights, u[:, size // 2])
    np.testing.assert_allclose(on_centre_line, list(PUBLISHED.values()), rtol=0, atol=0.01)


class CavityTest(ProgramTest):
    def velocity(self, *options, ranks):
        self.report = self.succeed(CAVITY, *options, ranks=ranks)
        return np.load(self.folder / "cavity.npy")

    def test_a_coarse_grid_meets_the_published_table(self):
        assert_meets_the_table(self.velocity("--size=48", ranks=0))
        self.assertIn("the flow is steady", self.report)
        iterations = map(int, re.findall(r"(\d+) pressure iterations", self.report))
        self.assertLessEqual(max(iterations), 8)
        self.assertEqual((self.folder / "cavity.png").read_bytes()[:4], b"\x89PNG")

    def test_it_agrees_on_1_3_and_4_ranks(self):
        for size in (2, 68):
            options = [f"--size={size}", "--reynolds=20", "--duration=0.1", "--backend=mpi"]
            alone = self.velocity(*options, ranks=1)
            self.assertGreater(np.abs(alone).max(), 1e-3)
            for ranks in (3, 4):
                np.testing.assert_allclose(self.velocity(*options, ranks=ranks), alone, atol=1e-11)

    def test_it_refuses_bad_options(self):
        self.refuse(CAVITY, "--size=1", saying=["--size", "2 or more"])
        self.refuse(CAVITY, "--size=8", "--reynolds=1000", saying=["1000", "16 times"])
