"""Every case for 4 ranks, on 2 hosts of 2, so that rounds mix the same-host path and a backend."""

from tests.support.programs import BACKENDS, CASES, ProgramTest


class TwoHostsTest(ProgramTest):
    def test_cases(self):
        for backend in BACKENDS:
            with self.subTest(backend=backend):
                env = {**self.hosts_of(2), "SHARDTENSOR_TEST_BACKEND": backend}
                self.assertIn(" 0 failed", self.succeed(CASES, "[ranks]", ranks=4, env=env))

    def test_replicas_agree_when_their_lines_lie_differently_on_the_hosts(self):
        for backend in BACKENDS:
            with self.subTest(backend=backend):
                env = {**self.hosts_of(3), "SHARDTENSOR_TEST_BACKEND": backend}
                report = self.succeed(CASES, "replicas along another axis*", ranks=6, env=env)
                self.assertIn("1 passed, 0 failed", report)

    def test_replicas_of_a_solve_agree_on_unevenly_filled_hosts(self):
        report = self.succeed(CASES, "replicas of a large solve*", ranks=3, env=self.hosts_of(2))
        self.assertIn("1 passed, 0 failed", report)
