import os
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tests.examples import series_models as models
from tests.support.programs import FILM, FITS, GPVAE, IS_SANITIZED, ProgramTest

WINDOW = 12
TRAINING = 140
IMPUTERS = {
    "fits": ([FITS, "--impute"], models.fits_imputer),
    "film": ([FILM, "--orders=3,8"], models.film_imputer),
    "gpvae": ([GPVAE], models.gpvae_imputer),
}


def figure(output, name):
    return float(re.search(rf"^{name}=(.*)$", output, re.MULTILINE)[1])


class SeriesTest(ProgramTest):
    def setUp(self):
        super().setUp()
        random = np.random.default_rng(1)
        self.data = np.sin(np.arange(200)[:, None] / [2, 3, 5]) * [1, 10, 100] + [5, 0, -50]
        self.data += random.normal(0, 0.1, self.data.shape)
        self.data[random.random(self.data.shape) < 0.1] = np.nan
        self.mean = np.nanmean(self.data[:TRAINING], 0)
        self.deviation = np.nanstd(self.data[:TRAINING], 0)
        self.standard = (self.data - self.mean) / self.deviation
        header = '<script>&"\x01,b,ünï'
        np.savetxt(self.folder / "in.csv", self.data, "%.17g", ",", header=header, comments="")

    def train(self, *words, ranks=0):
        files = ["--data=in.csv", "--weights=weights", "--output=out.npy", "--plot=out.svg"]
        output = self.succeed(*words, *files, "--dtype=float64", ranks=ranks)
        weights = {file.stem: np.load(file) for file in (self.folder / "weights").iterdir()}
        return output, weights, np.load(self.folder / "out.npy")

    def train_on_any_ranks(self, *words):
        """Trains for 20 steps on 1, 3 and 4 ranks, with a batch that neither 3 nor 4 divides."""
        words = [*words, "--steps=20", "--batch=5"]
        output, weights, result = self.train(*words)
        for ranks, backend in [(3, "gloo"), (4, "mpi")]:
            other = self.train(*words, f"--backend={backend}", ranks=ranks)
            self.assertEqual(other[0], output)
            for name, tensor in weights.items():
                np.testing.assert_allclose(other[1][name], tensor, 1e-9, 1e-9, err_msg=name)
            np.testing.assert_allclose(other[2], result, 1e-9, 1e-9)
        titles = [
            "".join(node.itertext()) for node in ElementTree.parse(self.folder / "out.svg").iter()
        ]
        self.assertLessEqual({'<script>&" ', "ünï"}, set(titles))
        return output, weights, result

    def test_fits_forecasts_as_numpy_does_on_any_ranks(self):
        output, weights, result = self.train_on_any_ranks(FITS, "--look-back=24", "--horizon=7")
        self.assertTrue(weights["weight"].imag.any())
        inputs = np.vstack([np.zeros(3), self.standard])
        for row in range(1, len(inputs)):
            inputs[row] = np.where(np.isnan(inputs[row]), inputs[row - 1], inputs[row])

        def forecast(row):
            return models.fits(
                weights["weight"], weights["bias"], inputs[row - 23 : row + 1].T, 7, True
            ).T

        np.testing.assert_allclose(result, forecast(200) * self.deviation + self.mean, 1e-10)
        misses = [forecast(row) - self.standard[row : row + 7] for row in range(160, 194)]
        self.assertAlmostEqual(figure(output, "test_mse"), np.nanmean(np.square(misses)), 5)

    def test_imputers_fill_gaps_as_numpy_does_on_any_ranks(self):
        for name, (words, reference) in IMPUTERS.items():
            with self.subTest(name):
                _, weights, result = self.train_on_any_ranks(*words, f"--window={WINDOW}")
                estimate = np.empty_like(self.data)
                for start in [*range(0, 200 - WINDOW, WINDOW), 200 - WINDOW]:
                    x = self.standard[start : start + WINDOW]
                    estimate[start : start + WINDOW] = reference(
                        weights, np.nan_to_num(x), ~np.isnan(x)
                    )
                known = ~np.isnan(self.data)
                np.testing.assert_array_equal(result[known], self.data[known])
                np.testing.assert_allclose(
                    result[~known], (estimate * self.deviation + self.mean)[~known], 1e-9
                )

    def test_imputers_beat_the_mean_on_held_out_values(self):
        for name, (words, _) in IMPUTERS.items():
            with self.subTest(name):
                output = self.succeed(*words, "--epochs=2", "--window=24", ranks=2)
                self.assertLess(figure(output, "test_mae"), 0.8 * figure(output, "mean_fill_mae"))

    def test_gpvae_has_the_published_loss_under_each_prior(self):
        distance = abs(np.subtract(*np.indices((WINDOW, WINDOW))))
        priors = [
            (
                "cauchy",
                7,
                1,
                lambda scale: 1 / (1 + (distance / scale) ** 2) + 0.001 * (distance == 0),
            ),
            ("rbf", 1.2, 1, lambda scale: np.exp(-((distance / scale) ** 2))),
            ("matern", 4, 3, lambda scale: np.exp(-distance / np.sqrt(scale))),
            ("diffusion", 0.3, 1, lambda scale: (distance == 0) + scale * (distance == 1)),
        ]
        draws = 2000
        x = self.data[:WINDOW]
        x = (x - np.nanmean(x, 0)) / np.nanstd(x, 0)
        for name, length, samples, kernel in priors:
            output, weights, _ = self.train(
                *(
                    GPVAE,
                    f"--window={WINDOW}",
                    f"--split={WINDOW},90,90",
                    "--epochs=1",
                    "--rate=0",
                    "--hide=0",
                ),
                *(
                    f"--kernel={name}",
                    f"--length-scale={length}",
                    "--latents=3",
                    "--kernel-scales=2",
                ),
                *(f"--draws={draws}", f"--importance-samples={samples}"),
            )
            kernels = [kernel(length), kernel(length), kernel(length / 2)]
            losses = models.gpvae_losses(
                weights, np.nan_to_num(x), ~np.isnan(x), kernels, 0.2, samples, draws
            )
            loss = float(re.search(r"loss (\S+),", output)[1])
            self.assertAlmostEqual(
                loss, losses.mean(), delta=6 * losses.std() / np.sqrt(draws), msg=name
            )

    def test_fits_reaches_the_published_error_on_etth1(self):
        path = Path(os.environ.get("SHARDTENSOR_TEST_DATA", "")) / "ETTh1.csv"
        if IS_SANITIZED or not path.exists():
            self.skipTest("it needs ETTh1.csv in SHARDTENSOR_TEST_DATA, and an optimised build")
        output = self.succeed(
            FITS, "--data", path, "--look-back", 360, "--horizon", 96, "--epochs", 20, ranks=2
        )
        self.assertRegex(output, r"\ntest_mse=\S+\n$")
        self.assertAlmostEqual(figure(output, "test_mse"), 0.372, delta=0.003)

    def test_a_resumed_run_ends_as_an_unbroken_one(self):
        for words in ([FITS, "--look-back=24", "--horizon=7"], [GPVAE, f"--window={WINDOW}"]):
            _, _, unbroken = self.train(*words, "--epochs=4")
            words.append(f"--checkpoint={Path(words[0]).name}")
            self.train(*words, "--epochs=2", ranks=3)
            output, _, resumed = self.train(*words, "--epochs=4", ranks=2)
            self.assertRegex(output, "after epoch 2\nepoch 3 of 4")
            np.testing.assert_allclose(resumed, unbroken, 1e-9, 1e-9)
        words = [FITS, "--data=in.csv", "--look-back=30", "--horizon=7", "--checkpoint=fits"]
        self.refuse(*words, saying=["model.bias", "complex64"])

    def test_bad_input_is_named_once(self):
        (self.folder / "bad.csv").write_text("a,b\n1,2\n3,4\n5,six\n6,7\n")
        errors = self.refuse(FILM, "--data=bad.csv", saying=["line 4", '"six"'], ranks=3)
        self.assertEqual(errors.count("error:"), 1)
        self.refuse(FITS, "--data=none.csv", saying=["none.csv"])
        self.refuse(FITS, "--data=in.csv", saying=["456 rows", "training part has 140"])
        self.refuse(FITS, "--split=0.9,0.2,0.1", saying=["--split", "3000 rows"])
        self.refuse(FITS, "--cut-off=182", saying=["--cut-off", "181"])
        self.refuse(FITS, "--batch=0", saying=["--batch"])
        self.refuse(
            GPVAE, "--kernel=diffusion", "--length-scale=1", saying=["--length-scale", "0.5"]
        )
        self.refuse(FITS, "--steps=1", "--plot=no/plot.svg", saying=["no/plot.svg"], ranks=2)
