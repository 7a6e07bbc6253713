"""Faults among real processes; see tests/support/fault_program.cc."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from tests.support.programs import BACKENDS, FAULTY, IS_SANITIZED, ProgramTest, finish, wait_until

OUT_OF_MEMORY, IO, MISMATCH, TIMEOUT, TRANSPORT = 1, 2, 4, 5, 6
FAULTY_RANK = 1
# A fault that the deadline had to catch would have the wrong code.
DISTANT = 30
SOON = 4 if IS_SANITIZED else 3
UNDER_MPIRUN = [("mpirun", backend) for backend in BACKENDS]
WITHOUT_MPI = [("directory", "gloo")]
APPLICATION_MPI = [("hosted", backend) for backend in BACKENDS]

DISAGREEMENTS = {
    "operation": ["the operation", "max", "sum"],
    "reduction": ["the reduction in full_tensor", "max", "sum"],
    "each-is-root": ["the root of gather"],
    "none-is-root": ["the root of gather"],
    "none-is-root-large": ["the root of gather"],
    "none-is-root-then-agree": ["the root of gather"],
    "src": ["scatter_tensor", "src", "0 and 1"],
    "dtype": ["the dtype in full_tensor", "int32", "float32"],
    "shape": ["the global shape in full_tensor"],
    "placements": ["the placements in redistribute"],
    "nothing-to-move": ["the operation", "redistribute"],
    "cuts": ["the cuts in full_tensor"],
    "halo": ["the halo in with_halo"],
    "skipped-call": ["the operation", "max", "sum"],
    "skipped-move": ["the operation", "redistribute"],
    # Ranks that only send run ahead, so which pair of calls is compared first varies.
    "bad-argument": ["gather", "make the same calls"],
    "agree": ["the operation", "agree", "sum"],
    "new-mesh": ["the operation", "DeviceMesh", "sum"],
    "other-backend": ["the operation", "max", "sum"],
}


class Outcome:
    """By surviving rank, the first error and the next, as (code, message); and exit statuses."""

    def __init__(self, folder, survivors, statuses):
        self.statuses = statuses
        self.errors = {}
        for rank in survivors:
            if (path := folder / f"rank-{rank}.txt").exists():
                lines = [line.split(" ", 1) for line in path.read_text().splitlines()]
                self.errors[rank] = [(int(code), text) for code, text in lines]


class FaultTest(ProgramTest):
    def provoke(self, fault, way, ranks, timeout, survivors):
        launcher, backend = way
        folder = self.folder / f"{fault}-{launcher}-{backend}-{ranks}"
        folder.mkdir()
        words = [FAULTY, fault, backend, timeout] + (["hosted"] if launcher == "hosted" else [])
        if launcher == "directory":
            started = [self.start_rank(rank, ranks, *words, folder=folder) for rank in range(ranks)]
        else:
            started = [self.start(*words, ranks=ranks, folder=folder)]
        wait_until(
            lambda: (
                all((folder / f"rank-{rank}.txt").exists() for rank in survivors)
                or all(process.poll() is not None for process in started)
            )
        )
        (folder / "release").touch()
        if launcher == "directory" and fault.endswith("stop"):
            # The others have to get through their tear-down while the faulty rank is still stopped.
            for rank in survivors:
                started[rank].wait(timeout=60)
            started[FAULTY_RANK].send_signal(signal.SIGKILL)
        return Outcome(folder, survivors, [finish(process).returncode for process in started])

    def check_all(self, faults, ways, check, ranks=3, timeout=DISTANT, has_departure=False):
        """Calls check(fault, errors of a rank) for each survivor of each fault."""
        survivors = [rank for rank in range(ranks) if not (has_departure and rank == FAULTY_RANK)]
        with ThreadPoolExecutor(2) as pool:
            runs = {
                (fault, way): pool.submit(self.provoke, fault, way, ranks, timeout, survivors)
                for fault in faults
                for way in ways
            }
        for (fault, way), run in runs.items():
            with self.subTest(fault=fault, way=way, ranks=ranks):
                outcome = run.result()
                if way in WITHOUT_MPI:
                    self.assertEqual({outcome.statuses[rank] for rank in survivors}, {1})
                else:
                    self.assertNotIn(outcome.statuses[0], (0, 124))
                if check is None:
                    self.assertNotIn(-1, [first[0] for first, _ in outcome.errors.values()])
                    continue
                self.assertEqual(sorted(outcome.errors), survivors)
                for errors in outcome.errors.values():
                    check(fault, errors)

    def check_error(self, error, codes, words):
        self.assertIn(error[0], codes, error[1])
        for word in words:
            self.assertIn(word, error[1])

    def check_disagreement(self, fault, errors):
        first, second = errors
        self.check_error(first, [MISMATCH], DISAGREEMENTS[fault])
        if fault == "halo":
            self.assertIn("with halo widths {", first[1])
        if fault == "src":  # Every rank saw the fault before anything moved.
            self.assertEqual(second[0], -1)
        else:
            self.check_error(second, [MISMATCH], DISAGREEMENTS[fault])

    def test_disagreements_are_named_on_every_rank_long_before_the_deadline(self):
        self.check_all(DISAGREEMENTS, UNDER_MPIRUN, self.check_disagreement)

    def test_disagreements_are_named_without_mpi(self):
        faults = ["each-is-root", "none-is-root", "shape", "agree"]
        self.check_all(faults, WITHOUT_MPI, self.check_disagreement, ranks=4)

    def test_two_ranks_that_send_each_other_nothing_find_out(self):
        faults = ["each-is-root", "none-is-root", "none-is-root-large", "agree"]
        self.check_all(faults, UNDER_MPIRUN, self.check_disagreement, ranks=2)

    def test_a_silent_rank_is_named_at_the_deadline(self):
        def check(_, errors):
            for error in errors:
                self.check_error(
                    error, [TIMEOUT], [f"after {SOON} s", f"waiting for rank {FAULTY_RANK};"]
                )
            self.assertIn("after an earlier error", errors[1][1])

        faults = ["skip", "amid-skip", "stop", "amid-stop", "timed-stop"]
        self.check_all(faults, UNDER_MPIRUN + WITHOUT_MPI, check, 4, SOON, has_departure=True)

    def check_departure(self, _, errors):
        for error in errors:
            self.check_error(error, [TRANSPORT], [f"rank {FAULTY_RANK}", "left the job"])

    def test_a_rank_that_leaves_is_named_long_before_the_deadline(self):
        faults = ["return", "amid-return", "exit", "amid-exit", "throw", "amid-throw"]
        self.check_all(faults, UNDER_MPIRUN + WITHOUT_MPI, self.check_departure, has_departure=True)

    def test_faults_are_named_across_two_hosts(self):
        with patch.dict(os.environ, self.hosts_of(2)):
            faults = ["none-is-root-large", "shape", "agree"]
            self.check_all(faults, UNDER_MPIRUN, self.check_disagreement, ranks=4)
            self.check_all(["amid-exit"], UNDER_MPIRUN, self.check_departure, 4, has_departure=True)

    def test_ranks_that_only_send_learn_that_the_receiver_has_left(self):
        self.check_all(["sink"], UNDER_MPIRUN, self.check_departure, has_departure=True)

    def test_a_rank_that_dies_is_named_without_mpi(self):
        faults = ["crash", "kill", "amid-kill", "timed-kill"]
        self.check_all(faults, WITHOUT_MPI, self.check_departure, 4, has_departure=True)

    def test_mpirun_ends_non_zero_when_a_rank_dies(self):
        faults = ["crash", "kill", "amid-kill", "timed-kill"]
        self.check_all(faults, UNDER_MPIRUN, None, has_departure=True)

    def test_an_application_that_finalizes_early_is_named(self):
        self.check_all(["return"], APPLICATION_MPI, self.check_departure, has_departure=True)

    def test_an_application_is_told_to_abort_after_a_timeout(self):
        def check(_, errors):
            self.check_error(errors[0], [TIMEOUT], ["MPI_Abort"])

        self.check_all(["amid-stop"], [("hosted", "mpi")], check, 3, SOON, has_departure=True)

    def test_one_rank_cannot_allocate(self):
        if IS_SANITIZED:
            self.skipTest("AddressSanitizer cannot run with a limit on the address space")

        def check(fault, errors):
            call = "full_tensor" if fault == "allocate" else "redistribute"
            self.check_error(errors[0], [OUT_OF_MEMORY], [call, "cannot allocate"])
            self.assertNotEqual(errors[1][0], -1)

        self.check_all(["allocate", "allocate-on-other-mesh"], UNDER_MPIRUN + WITHOUT_MPI, check)

    def test_one_rank_runs_out_of_memory_within_a_call(self):
        if IS_SANITIZED:
            self.skipTest("AddressSanitizer cannot run with a limit on the address space")

        def check(fault, errors):
            self.check_error(errors[0], [OUT_OF_MEMORY], [f"{fault}: cannot allocate"])

        self.check_all(["index_select", "fft", "DeviceMesh"], UNDER_MPIRUN + WITHOUT_MPI, check)

    def test_a_failed_read_within_agree_leaves_the_mesh_working(self):
        def check(_, errors):
            self.check_error(errors[0], [IO], ["load_npy", "absent.npy", f"rank {FAULTY_RANK}"])
            self.assertEqual(errors[1][0], -1)

        self.check_all(["read"], UNDER_MPIRUN + WITHOUT_MPI, check)
