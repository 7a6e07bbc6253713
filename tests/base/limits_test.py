"""Programs under real limits; see tests/support/limit_program.cc."""

import os
import re
import time
import unittest
import uuid
from pathlib import Path

from tests.support.programs import COMMAND, IS_SANITIZED, LIMITED, ProgramTest, finish

MIB = 1 << 20
EFFORT = int(os.environ.get("SHARDTENSOR_TEST_EFFORT", "1"))


@unittest.skipIf(IS_SANITIZED, "AddressSanitizer cannot run with a limit on the address space")
class AddressLimitTest(ProgramTest):
    def test_every_operator_gives_its_result_or_runs_out_of_memory(self):
        env = {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
        result = self.launch(LIMITED, "sweep", EFFORT, env=env)
        lines = self.check_success(result).splitlines()
        self.assertGreater(len(lines), 20)
        for line in lines:
            self.assertRegex(line, r": refused( refused| right)* right$", result.stderr)
        self.assertEqual(result.stderr, "")

    def test_a_product_of_matrices_fits_in_400_megabytes(self):
        for threads in ("1", "64"):
            env = {"OMP_NUM_THREADS": threads}
            self.succeed("prlimit", f"--as={400000 << 10}", LIMITED, "matmul", 1, env=env)

    def test_ranks_that_are_threads_take_turns_with_one_buffer_of_openblas(self):
        words = ("prlimit", f"--as={400 * MIB}", f"--stack={2 * MIB}", LIMITED, "matmul", 4)
        self.succeed(*words, env={"MALLOC_ARENA_MAX": "1"})

    def test_a_product_with_no_room_for_the_buffer_of_openblas_is_refused(self):
        for limit in (f"--as={200 * MIB}", f"--data={100 * MIB}"):
            saying = ["out of memory: matmul:", "OpenBLAS", "ulimit"]
            self.refuse("prlimit", limit, LIMITED, "matmul", 1, saying=saying)

    def test_a_program_that_multiplies_nothing_needs_no_room_for_openblas(self):
        self.succeed("prlimit", f"--as={200 * MIB}", LIMITED, "tensor", 1)

    def test_the_cache_leaves_addresses_to_the_host(self):
        self.succeed("prlimit", f"--as={500 * MIB}", LIMITED, "phases", 250)

    def test_threads_whose_stacks_do_not_fit_are_not_started(self):
        env = {"OMP_NUM_THREADS": "4", "OMP_STACKSIZE": "1G"}
        words = ("prlimit", f"--as={1000 * MIB}", LIMITED, "threads")
        self.assertEqual(self.succeed(*words, env=env), "0\n")
        self.assertEqual(self.succeed(*words, env={**env, "OMP_STACKSIZE": "1M"}), "3\n")

    def test_the_doctor_names_the_limit(self):
        report = self.succeed("prlimit", f"--as={900 * MIB}", COMMAND, "doctor", "--backend=gloo")
        self.assertRegex(report, "limits +900 MiB of addresses")


def own_group(controller):
    """The folder of this process's control group, and whether that is of version 2."""
    lines = Path("/proc/self/cgroup").read_text()
    if found := re.search(rf"(?m)^\d+:(?:\w+,)*{controller}(?:,\w+)*:/(.*)$", lines):
        return Path("/sys/fs/cgroup", controller, found[1]), False
    return Path("/sys/fs/cgroup", lines.partition("0::/")[2].strip()), True


@unittest.skipIf(IS_SANITIZED, "AddressSanitizer holds on to freed memory")
class ControlGroupTest(ProgramTest):
    def make_group(self, parent):
        group = parent / f"shardtensor-test-{uuid.uuid4().hex}"
        group.mkdir()
        self.addCleanup(self.remove_group, group)
        return group

    def remove_group(self, group):
        # A process stays in its group for a moment after it has ended.
        for _ in range(500):
            if not (group / "cgroup.procs").read_text():
                break
            time.sleep(0.01)
        group.rmdir()

    def within(self, controller, version_1, version_2):
        """The words that start a program just below a new group with these settings."""
        parent, is_v2 = own_group(controller)
        try:
            (parent / "cgroup.procs").stat()
            group = self.make_group(parent)
            for name, value in (version_2 if is_v2 else version_1).items():
                if "sw" not in name or (group / name).exists():
                    (group / name).write_text(str(value))
            inner = self.make_group(group)
        except OSError as error:
            self.skipTest(f"control groups cannot be made here: {error}")
        return ("sh", "-c", 'echo $$ >"$0" && exec "$@"', inner / "cgroup.procs")

    def within_memory(self, size):
        version_1 = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        return self.within("memory", version_1, {"memory.max": size, "memory.swap.max": 0})

    def test_a_program_that_peaks_at_160_mib_runs_in_256(self):
        self.succeed(*self.within_memory(256 * MIB), LIMITED, "phases", 160)

    def test_ranks_that_take_turns_at_160_mib_share_256(self):
        words = (*self.within_memory(256 * MIB), LIMITED, "phases", 160)
        for result in self.launch_without_mpi(*words, ranks=3):
            self.check_success(result)

    def test_a_tensor_beyond_the_limit_is_refused(self):
        within = self.within_memory(256 * MIB)
        self.assertEqual(self.succeed(*within, LIMITED, "tensor", 200), "")
        self.assertRegex(self.succeed(*within, LIMITED, "tensor", 300), "full: .* control group")

    def test_shards_that_fit_one_at_a_time_are_refused_on_every_rank(self):
        words = (*self.within_memory(256 * MIB), LIMITED, "tensor", 120)
        for result in self.launch_without_mpi(*words, ranks=3):
            self.assertIn("control group", self.check_success(result))

    def test_working_arrays_beyond_the_limit_are_refused(self):
        saying = ["out of memory: index_select:", "working array", "control group"]
        self.refuse(*self.within_memory(256 * MIB), LIMITED, "index", 140, saying=saying)

    def test_a_quota_of_one_core_starts_no_threads(self):
        if len(os.sched_getaffinity(0)) == 1:
            self.skipTest("there is only one core anyway")
        within = self.within("cpu", {"cpu.cfs_quota_us": 100000}, {"cpu.max": "100000 100000"})
        self.assertEqual(self.succeed(*within, LIMITED, "threads"), "0\n")
        chosen = self.start(*within, LIMITED, "threads", env={"OMP_NUM_THREADS": "2"})
        self.assertEqual(self.check_success(finish(chosen)), "1\n")
