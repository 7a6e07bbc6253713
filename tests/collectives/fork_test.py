"""The children of ranks that fork; see tests/support/host_program.cc."""

import json
import os
from unittest.mock import patch

from tests.support.programs import BACKENDS, HOST, IS_SANITIZED, ProgramTest


class ForkTest(ProgramTest):
    def setUp(self):
        super().setUp()
        if IS_SANITIZED:
            # Memory that only the parent's threads point to looks like a leak in the child.
            options = os.environ["ASAN_OPTIONS"] + ":detect_leaks=0"
            self.enterContext(patch.dict(os.environ, ASAN_OPTIONS=options))

    def check_child(self, task):
        for backend in BACKENDS:
            with self.subTest(backend):
                self.succeed(HOST, "child", backend, task, ranks=2)
        for same_host in "01":
            with self.subTest(same_host=same_host):
                env = {"SHARDTENSOR_SAME_HOST": same_host}
                for result in self.launch_without_mpi(
                    HOST, "child", "gloo", task, ranks=2, env=env
                ):
                    self.check_success(result)

    def test_a_child_that_returns_from_main_leaves_the_job_alone(self):
        self.check_child("return")

    def test_a_child_leaves_an_exchange_that_is_under_way_to_its_parent(self):
        self.check_child("amid")

    def test_a_child_reads_gathered_tensors_that_its_parent_has_since_overwritten(self):
        self.check_child("read")

    def test_a_child_that_communicates_is_refused(self):
        self.check_child("communicate")

    def test_a_child_computes_without_its_parents_threads(self):
        self.succeed(HOST, "child", "gloo", "compute", env={"OMP_NUM_THREADS": "2"})

    def test_a_child_writes_nothing_in_its_parents_trace(self):
        self.succeed(HOST, "child", "gloo", "compute", env={"SHARDTENSOR_TRACE": "trace"})
        events = json.loads((self.folder / "trace/rank-0.json").read_text())["traceEvents"]
        names = {event["name"] for event in events}
        self.assertIn("sum", names)
        self.assertNotIn("max", names)
