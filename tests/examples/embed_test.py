import numpy as np

from tests.support.programs import BACKENDS, EMBED, ProgramTest


def plate_after(steps):
    """Returns the expected plate, indexed by x and then y."""
    plate = np.zeros((50, 37))
    plate[:10, 20:30] = 1
    for _ in range(steps):
        walled = np.pad(plate, ((0, 0), (1, 1)), constant_values=((0, 0), (1, 0)))
        around = np.roll(plate, 1, 0) + np.roll(plate, -1, 0) + walled[:, :-2] + walled[:, 2:]
        plate = plate + 0.2 * (around - 4 * plate)
    return plate


class EmbedTest(ProgramTest):
    def test_any_ranks_give_numpys_field(self):
        expected = plate_after(400)
        for backend in BACKENDS:
            for ranks in (1, 2, 4, 6):
                with self.subTest(backend=backend, ranks=ranks):
                    output = self.succeed(EMBED, "--backend", backend, ranks=ranks)
                    self.assertIn(f"step 100: total {plate_after(100).sum():.9f}", output)
                    np.testing.assert_array_equal(np.load(self.folder / "embed.npy"), expected)

    def test_bad_options_are_refused(self):
        self.refuse(EMBED, "--steps", saying=["usage"])
        self.refuse(EMBED, "--backend=ucx", ranks=2, saying=["ucx"])
