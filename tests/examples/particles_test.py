import re

import numpy as np

from tests.support.programs import IS_SANITIZED, PARTICLES, ProgramTest

REPORT = r"(\d+) particles, (\d+) to \d+ per rank; (\d+) plans; (\S+) MiB in use, (\S+) cached"


def positions_after(count, steps):
    spread = np.fmod(np.arange(count)[:, None] * np.sqrt([2.0, 3, 5, 7]), 1) - 0.5
    position, velocity = spread[:, :2], 0.5 * spread[:, 2:] + 0.2
    for _ in range(steps):
        velocity = velocity - 0.05 * position
        position = position + 0.05 * velocity
    return position


class ParticlesTest(ProgramTest):
    def test_a_million_particles_survive_200_steps_with_flat_caches(self):
        count = 100_000 if IS_SANITIZED else 1_000_000
        output = self.succeed(PARTICLES, f"--count={count}", "--backend=mpi", ranks=3)
        self.assertIn(f"each of the {count} particles is there once", output)
        self.assertIn(f"the grid holds {count} particles", output)
        totals, least, plans, in_use, cached = np.array(re.findall(REPORT, output), float).T
        self.assertEqual(list(totals), [count] * 10)
        self.assertEqual(len(set(least)), 10)
        self.assertEqual((len(set(plans)), len(set(in_use))), (1, 1))
        # The pool has met every size once the cloud has swung to and fro, after 126 steps.
        self.assertLess(max(cached[7:]), 1.1 * max(cached[:7]))

    def test_positions_have_numpys_bits_with_empty_ranks_too(self):
        for count, ranks in ((1000, 4), (2, 3), (0, 2)):
            self.succeed(PARTICLES, f"--count={count}", "--steps=30", "--output=p.npy", ranks=ranks)
            got = np.load(self.folder / "p.npy")
            np.testing.assert_array_equal(got, positions_after(count, 30))
