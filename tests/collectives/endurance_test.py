import numpy as np

from tests.support.programs import BACKENDS, HOST, ProgramTest


class RepetitionTest(ProgramTest):
    """In half of the jobs, the ranks call exit straight after a long message."""

    def words(self, repeat, backend):
        return [HOST, "send", backend] if repeat % 2 else [HOST, "tour", backend, "x"]

    def test_200_jobs_start_and_end_under_mpirun(self):
        for repeat in range(200):
            result = self.launch(*self.words(repeat, BACKENDS[repeat // 2 % 2]), ranks=3)
            self.assertEqual((result.returncode, result.stderr), (0, ""), repeat)

    def test_200_jobs_start_and_end_in_one_directory(self):
        for repeat in range(200):
            for result in self.launch_without_mpi(*self.words(repeat, "gloo"), ranks=3):
                self.assertEqual((result.returncode, result.stderr), (0, ""), repeat)


class FootprintTest(ProgramTest):
    def check_flat(self, report):
        # The first samples are taken while caches fill.
        samples = np.loadtxt(report.splitlines())
        self.assertEqual(samples.shape, (10, 4))
        growth = samples[7:].min(axis=0) - samples[1:4].max(axis=0)
        heap, resident, descriptors, threads = growth
        self.assertLess(heap, 32 << 10, report)
        self.assertLess(resident, 2 << 20, report)
        self.assertLessEqual(max(descriptors, threads), 0, report)

    def soak(self, what, repeats):
        for backend in BACKENDS:
            with self.subTest(backend=backend):
                self.check_flat(self.succeed(HOST, "soak", backend, what, repeats, ranks=2))

    def test_100000_mixed_operations(self):
        self.soak("operations", 100000)

    def test_1000_meshes(self):
        self.soak("meshes", 1000)

    def test_1000_worlds(self):
        self.soak("worlds", 1000)
