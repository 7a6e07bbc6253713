import numpy as np

from tests.support.programs import FNO, ProgramTest


class FnoTest(ProgramTest):
    def fields(self, *words, ranks=0):
        self.succeed(FNO, "--output=out.npy", *words, ranks=ranks)
        return np.load(self.folder / "out.npy")

    def test_every_mesh_trains_as_one_rank_does(self):
        words = [
            "--dtype=float64",
            "--size=17",
            "--modes=4",
            "--width=4",
            "--batch=3",
            "--steps=15",
        ]
        alone = self.fields(*words)
        # Two ranks that share a field sum its modes, and three transpose it.
        for ranks, *more in [(4,), (6, "--domain=3", "--backend=mpi")]:
            np.testing.assert_allclose(self.fields(*words, *more, ranks=ranks), alone, 0, 1e-9)

    def test_it_learns_the_allen_cahn_equation(self):
        fields = self.fields("--size=24", "--modes=6", "--steps=200", "--plot=out.png", ranks=2)
        u, end, predicted = fields.swapaxes(0, 1)
        k = 2 * np.pi * np.fft.fftfreq(24, 1 / 24)
        decay = np.exp(-0.001 * 0.25 * (k[:, None] ** 2 + k**2))
        for _ in range(8):
            u = np.fft.ifft2(np.fft.fft2(u) * decay).real
            u /= np.sqrt(np.exp(-0.5) + (1 - np.exp(-0.5)) * u**2)
        np.testing.assert_allclose(end, u, 0, 1e-5)
        self.assertLess(np.linalg.norm(predicted - u), 0.15 * np.linalg.norm(u))
        self.assertEqual((self.folder / "out.png").read_bytes()[1:4], b"PNG")

    def test_bad_sizes_are_named(self):
        self.refuse(FNO, "--size=15", saying=["--size is 15", "at least 16"])
        self.refuse(FNO, "--width=0", saying=["--width", "positive"])
