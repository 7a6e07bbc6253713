import numpy as np

from tests.support.programs import SURROGATE, ProgramTest


class SurrogateTest(ProgramTest):
    def fields(self, *words, ranks=0):
        self.succeed(SURROGATE, "--output=out.npy", *words, ranks=ranks)
        return np.load(self.folder / "out.npy")

    def test_every_mesh_trains_as_one_rank_does(self):
        words = ["--dtype=float64", "--size=20", "--width=4", "--batch=3", "--steps=20"]
        alone = self.fields(*words)
        for ranks, *more in [(4,), (6, "--domain=3", "--backend=mpi", "--shard-parameters")]:
            np.testing.assert_allclose(self.fields(*words, *more, ranks=ranks), alone, 0, 1e-9)

    def test_it_learns_the_heat_equation(self):
        fields = self.fields("--size=32", "--steps=120", "--plot=out.png", ranks=2)
        u, end, predicted = fields.swapaxes(0, 1)
        for _ in range(24):
            p = np.pad(u, [(0, 0), (1, 1), (1, 1)])
            u = 0.2 * (u + p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2])
        np.testing.assert_allclose(end, u, 0, 1e-5)
        self.assertLess(np.linalg.norm(predicted - u), 0.4 * np.linalg.norm(u))
        self.assertEqual((self.folder / "out.png").read_bytes()[1:4], b"PNG")

    def test_bad_sizes_are_named(self):
        self.refuse(SURROGATE, "--size=30", saying=["multiples of 4"])
        self.refuse(SURROGATE, "--domain=2", saying=["--domain", "3 ranks"], ranks=3)
