"""The CPU's kernels beside a host's libraries and threads; see tests/support/guest_program.cc."""

import os
import shutil

from tests.support.programs import ProgramTest

GUEST = os.path.abspath("tests/support/guest_program")
WIDE_BLAS = os.path.abspath("tests/support/libwide_blas.so")
SKIPPED = 77


class GuestTest(ProgramTest):
    def run_guest(self, *words, **options):
        result = self.launch(GUEST, *words, **options)
        if result.returncode == SKIPPED:
            self.skipTest("a library or an option is missing")
        return self.check_success(result)

    def test_algebra_is_right_beside_a_blas_with_64_bit_integers(self):
        self.run_guest("algebra", WIDE_BLAS, "solve")

    def test_algebra_is_right_if_that_blas_is_loaded_later(self):
        # The first call loads OpenBLAS, and binds only the routines that it uses.
        self.run_guest("algebra", "multiply", WIDE_BLAS, "solve")

    def test_algebra_is_right_if_the_host_has_openblas_behind_that_blas(self):
        self.run_guest("algebra", WIDE_BLAS, "libopenblas.so.0", "solve")

    def test_algebra_is_right_if_openblas_itself_has_64_bit_integers(self):
        shutil.copy(WIDE_BLAS, self.folder / "libopenblas.so.0")
        folders = f"{self.folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        self.run_guest("algebra", "solve", env={"LD_LIBRARY_PATH": folders})

    def test_the_threads_of_the_hosts_fftw_change_nothing_and_are_left_as_set(self):
        self.run_guest("fftw-threads", env={"OMP_NUM_THREADS": "1"})

    def test_transforms_go_on_after_the_host_cleans_up_fftw(self):
        # The C library then overwrites what is freed, so that any later use of it shows.
        self.run_guest("fftw-cleanup", env={"MALLOC_PERTURB_": "165"})

    def test_each_thread_touches_its_share_of_a_fresh_tensor_and_none_of_a_cached_one(self):
        env = {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
        # One rank has private memory, and two have shared heaps. A share has 30 huge pages.
        for ranks in (0, 2):
            lines = self.run_guest("pages", ranks=ranks, env=env).splitlines()
            fresh, cached = ([int(word) >= 25 for word in line.split()] for line in lines)
            self.assertEqual((sum(fresh), sum(cached)), (2, 0), lines)

    def test_the_first_tensor_of_a_program_already_has_the_ranks_threads(self):
        first, after_an_operator = self.run_guest("first-tensor").split()
        self.assertEqual(first, after_an_operator)

    def test_binding_threads_to_cores_does_not_lower_their_number(self):
        bound = self.run_guest("first-tensor", env={"OMP_PROC_BIND": "true"})
        self.assertEqual(bound, self.run_guest("first-tensor"))

    def test_the_threads_of_openblas_are_not_bound_to_the_main_threads_core(self):
        bound = self.run_guest("algebra", "solve", "cores", env={"OMP_PROC_BIND": "true"})
        self.assertEqual(int(bound), len(os.sched_getaffinity(0)))
