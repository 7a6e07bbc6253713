"""Every case for 4 ranks, on 2 hosts of 2, so that rounds mix the same-host path and a backend."""

from tests.support.programs import BACKENDS, CASES, ProgramTest


class TwoHostsTest(ProgramTest):
    def test_cases(self):
        for backend in BACKENDS:
            with self.subTest(backend=backend):
                env = {**self.hosts_of(2), "SHARDTENSOR_TEST_BACKEND": backend}
                self.assertIn(" 0 failed", self.succeed(CASES, "[ranks]", ranks=4, env=env))
