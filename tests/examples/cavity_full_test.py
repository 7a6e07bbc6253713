import numpy as np

from tests.examples import cavity_test
from tests.support.programs import CAVITY, ProgramTest


class FullCavityTest(ProgramTest):
    def test_the_default_grid_meets_the_table_alike_on_1_3_and_4_ranks(self):
        velocities = []
        for ranks in (1, 3, 4):
            self.assertIn("the flow is steady", self.succeed(CAVITY, ranks=ranks))
            velocities.append(np.load(self.folder / "cavity.npy"))
            cavity_test.assert_meets_the_table(velocities[-1])
            np.testing.assert_allclose(velocities[-1], velocities[0], rtol=0, atol=1e-8)
