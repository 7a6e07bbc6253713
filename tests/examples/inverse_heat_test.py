import json

import numpy as np

from tests.support.programs import DENY, INVERSE_HEAT, ProgramTest


def true_field(size):
    y, x = np.mgrid[:size, :size] / size
    spots = [(1, 0.4, 0.35), (0.8, 0.4, 0.6), (-0.7, 0.6, 0.5)]
    return sum(h * np.exp(-((y - v) ** 2 + (x - u) ** 2) / (2 * 0.07**2)) for h, v, u in spots)


class InverseHeatTest(ProgramTest):
    def recovered(self, *options, ranks):
        self.succeed(INVERSE_HEAT, *options, ranks=ranks)
        return np.load(self.folder / "inverse_heat.npy")

    def test_it_recovers_the_field_through_100_steps(self):
        field, truth = self.recovered("--backend=mpi", ranks=4), true_field(64)
        self.assertLess(np.linalg.norm(field - truth) / np.linalg.norm(truth), 0.01)

    def test_it_reports_the_times_of_a_forward_run_and_of_a_gradient(self):
        report = self.succeed(INVERSE_HEAT, "--size=8", "--steps=5", "--iterations=1")
        self.assertRegex(report, r"a forward run takes [\d.]+ ms, and a gradient [\d.]+ ms")

    def test_uneven_and_empty_shards_give_the_one_rank_answer(self):
        options = ["--size=4", "--steps=13", "--iterations=2"]
        alone = self.recovered(*options, ranks=0)
        for ranks in (3, 6):
            np.testing.assert_allclose(self.recovered(*options, ranks=ranks), alone, atol=1e-12)

    def test_it_gives_the_same_bits_where_executable_memory_is_refused(self):
        options = ["--size=20", "--steps=3", "--iterations=1"]
        usual = self.recovered(*options, ranks=0)
        self.succeed(DENY, "mprotect", INVERSE_HEAT, *options, env={"SHARDTENSOR_TRACE": "trace"})
        np.testing.assert_array_equal(np.load(self.folder / "inverse_heat.npy"), usual)
        events = json.loads((self.folder / "trace/rank-0.json").read_bytes())["traceEvents"]
        groups = [event["args"]["operators"] for event in events if event["cat"] == "fused"]
        self.assertTrue(any("roll" in group for group in groups))
        self.assertTrue(all(group.endswith("interpreted") for group in groups))
