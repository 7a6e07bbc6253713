from tests.support.programs import HEAT, HOST, ProgramTest


class JobTest(ProgramTest):
    def test_host_lends_half_of_its_ranks_and_keeps_mpi(self):
        for backend in ("gloo", "mpi"):
            # Two ranks each get 0 + ... + 9, and the host's rank 0 is rank 1 of the reversed half.
            self.assertEqual(self.succeed(HOST, "borrow", backend, ranks=4), "total 1090\n")

    def test_a_stalled_rank_ends_the_job_with_an_error(self):
        for backend in ("gloo", "mpi"):
            self.refuse(HOST, "stall", backend, ranks=2, saying=["sum", "waiting for rank 1"])

    def test_a_rank_that_exits_ends_the_job(self):
        for backend in ("gloo", "mpi"):
            result = self.launch(HOST, "quit", backend, ranks=2)
            self.assertIn(result.returncode, (1, 7))
            self.assertEqual(result.stdout, "")

    def test_bad_settings_are_named(self):
        for name, value in [("SHARDTENSOR_TIMEOUT", "soon"), ("GLOO_SOCKET_IFNAME", "absent0")]:
            self.refuse(HEAT, "--size=4", ranks=2, env={name: value}, saying=[name, value])
