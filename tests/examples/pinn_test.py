import numpy as np

from tests.support.programs import PINN, ProgramTest


class PinnTest(ProgramTest):
    def solution(self, *options, ranks):
        self.succeed(PINN, *options, ranks=ranks)
        return np.load(self.folder / "pinn.npy")

    def test_it_finds_the_known_solution_on_1_and_3_ranks(self):
        y, x = (np.mgrid[:64, :64] + 0.5) / 64
        exact = np.sin(np.pi * x) * np.sin(2 * np.pi * y)
        alone, sharded = self.solution(ranks=0), self.solution("--backend=mpi", ranks=3)
        self.assertLess(np.linalg.norm(alone - exact) / np.linalg.norm(exact), 0.01)
        np.testing.assert_allclose(sharded, alone, atol=1e-6)

    def test_empty_shards_give_the_one_rank_answer(self):
        options = ["--points=2", "--steps=5"]
        alone = self.solution(*options, ranks=0)
        np.testing.assert_allclose(self.solution(*options, ranks=6), alone, atol=1e-12)
