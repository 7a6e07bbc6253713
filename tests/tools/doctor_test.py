import re

from tests.support.programs import COMMAND, ProgramTest

COLLECTIVES = "barrier broadcast all_reduce reduce_scatter all_gather gather scatter all_to_all"


class DoctorTest(ProgramTest):
    def test_it_describes_the_job_and_checks_both_backends(self):
        report = self.succeed(COMMAND, "doctor", ranks=3, env={"CUDA_VISIBLE_DEVICES": ""})
        site, *backends = report.split("\nbackend ")
        version = self.succeed(COMMAND, "--version").strip()
        for text in (
            version,
            "\nleft out: ",
            "Gloo 0.",
            ": ranks 0-2",
            "lo (127.0.0.1)",
            "cpu (",
            "no GPU: ",
        ):
            self.assertIn(text, site)
        self.assertRegex(site, r"(?m)^mpi: (Open MPI v|MPICH Version: )\d.*, from /.*libmpi")
        self.assertEqual([part.split()[0] for part in backends], ["gloo", "mpi"])
        for part in backends:
            self.assertEqual(re.findall(r"(?m)^  (\w+) +ok$", part), COLLECTIVES.split())
            figures = re.search(r"latency ([\d.]+) us, bandwidth ([\d.]+) GB/s", part)
            self.assertGreater(min(map(float, figures.groups())), 0)

    def test_a_library_that_cannot_be_loaded_is_named(self):
        (self.folder / "libopenblas.so.0").write_text("This is no library.")
        report = self.succeed(COMMAND, "doctor", env={"LD_LIBRARY_PATH": str(self.folder)})
        self.assertRegex(report, "cannot load OpenBLAS|SHARDTENSOR_OPENBLAS")

    def test_one_backend(self):
        report = self.succeed(COMMAND, "doctor", "--backend", "mpi", ranks=2)
        self.assertEqual(re.findall(r"(?m)^backend (\w+)", report), ["mpi"])

    def test_alone_it_says_how_to_launch(self):
        self.assertIn("under mpirun", self.succeed(COMMAND, "doctor"))

    def test_one_backend_s_failure_does_not_hide_the_other(self):
        result = self.launch(COMMAND, "doctor", ranks=2, env={"GLOO_SOCKET_IFNAME": "absent0"})
        self.check_refusal(result, ["absent0"])
        self.assertRegex(result.stdout, r"(?s)backend gloo.*FAILED.*backend mpi.*bandwidth")

    def test_an_unknown_backend_is_an_error(self):
        self.refuse(COMMAND, "doctor", "--backend=ucx", ranks=2, saying=["ucx", "gloo"])
