"""Checks a build of host.cc."""

from tests.support.programs import BACKENDS


def check_host(test, program):
    # Two ranks each have the sum of (i - 1)(i + 1) round a ring of 1 to 8.
    total = 2 * sum((i % 8 + 1) * ((i - 2) % 8 + 1) for i in range(1, 9))
    for backend in BACKENDS:
        lines = test.succeed(program, backend, ranks=4).splitlines()
        test.assertEqual(lines[0], f"total {total}, ghost 4")
        test.assertEqual(
            ["MPI has been finalised" in line for line in lines[1:]], [True] * (backend == "mpi")
        )
