"""The same-host path where the system limits it, and what it leaves for others to see."""

import json
import os
import time
from pathlib import Path

import numpy as np

from tests.support.programs import (
    BACKENDS,
    CASES,
    COMMAND,
    DENY,
    HOST,
    IS_SANITIZED,
    ProgramTest,
    finish,
)

CONFORMANCE = ("-#", "[#conformance_test]~*2 GiB*,[#same_host_test]")
SIDE = 1003


class SameHostTest(ProgramTest):
    def doctor(self, *wrapper, env=None):
        return self.succeed(*wrapper, COMMAND, "doctor", "--backend=gloo", ranks=2, env=env)

    def test_each_limit_takes_away_only_what_it_has_to(self):
        for wrapper, expected in [
            (
                (DENY, "process_vm_readv"),
                "2 of 2 ranks; shared tensors on 2, cross-memory reads on 0",
            ),
            ((DENY, "memfd_create"), "0 of 2 ranks"),
            (("prlimit", "--fsize=65536"), "0 of 2 ranks"),
            (("prlimit", "--fsize=2000000"), "2 of 2 ranks; shared tensors on 0"),
            # Under this limit, the shared heap fills up.
            (("prlimit", "--fsize=9000000"), "2 of 2 ranks; shared tensors on 2"),
        ]:
            with self.subTest(wrapper=wrapper):
                results = self.launch_without_mpi(*wrapper, COMMAND, "doctor", ranks=2)
                self.assertIn(expected, [self.check_success(result) for result in results][0])

    def test_a_rank_that_cannot_map_its_peers_tensors_still_reads_them(self):
        if IS_SANITIZED or "cross-memory reads on 2" not in self.doctor():
            self.skipTest("it needs cross-memory reads, and a limit on addresses")
        self.succeed(HOST, "cramped", "gloo", ranks=2)

    def test_ranks_that_were_threads_leave_a_process_free_to_fork(self):
        self.succeed(HOST, "fork")

    def test_the_variable_turns_it_off(self):
        report = self.doctor(env={"SHARDTENSOR_SAME_HOST": "0"})
        self.assertIn("0 of 2 ranks", report)
        self.assertIn("it needs another rank on the host", report)
        env = {"SHARDTENSOR_SAME_HOST": "no"}
        self.refuse(HOST, "tour", "mpi", "x", ranks=2, env=env, saying=[*env, "0 or 1"])
        started = [
            self.start_rank(rank, 3, COMMAND, "doctor", env={"SHARDTENSOR_SAME_HOST": wish})
            for rank, wish in enumerate("101")
        ]
        self.assertIn("2 of 3 ranks", [self.check_success(finish(rank)) for rank in started][0])

    def test_borrowed_memory_conforms_without_cross_memory_reads(self):
        self.succeed(DENY, "process_vm_readv", CASES, *CONFORMANCE)

    def test_a_waiting_rank_sleeps_in_memory_that_is_private_and_has_no_name(self):
        before = set(os.listdir("/dev/shm"))
        started = [self.start_rank(rank, 2, HOST, "idle", "gloo") for rank in range(2)]
        for process in started:
            self.assertEqual(process.stdout.readline(), "ready\n")
        waiter = Path(f"/proc/{started[1].pid}")

        def ticks_used():
            return sum(map(int, (waiter / "stat").read_text().split()[13:15]))

        ticks = ticks_used()
        time.sleep(1)
        self.assertLess(ticks_used() - ticks, os.sysconf("SC_CLK_TCK") / 5)
        files = [fd.stat() for fd in (waiter / "fd").iterdir() if "memfd:" in os.readlink(fd)]
        self.assertEqual({(file.st_nlink, file.st_mode & 0o777) for file in files}, {(0, 0o600)})
        for process in started:
            process.kill()
            finish(process)
        self.assertLessEqual(set(os.listdir("/dev/shm")), before)

    def test_plan_counts_what_real_runs_send_and_hold(self):
        for ranks, columns, per_host, side, source, target, algorithm in [
            (4, 2, 2, SIDE, "S0,S1", "S1,S1", "direct"),
            (4, 2, 2, SIDE, "P,S1", "R,S0", "direct"),
            (6, 2, 3, SIDE, "P,P", "R,R", "hierarchical"),
            (6, 3, 4, SIDE, "S0,S0", "S1,R", "direct"),
            (4, 1, 4, SIDE, "S0,R", "S1,R", "direct"),
            (5, 1, 2, SIDE, "P,R", "S1,R", "hierarchical"),
            (5, 1, 3, SIDE, "S0,R", "R,R", "hierarchical"),
            (10, 1, 4, 10, "P,R", "R,R", "logarithmic"),
            (10, 2, 5, 90, "S0,S1", "R,R", "logarithmic"),
        ]:
            words = [f"--shape={side}x{side}", f"--mesh={ranks // columns}x{columns}"]
            words += [f"--from={source}", f"--to={target}", f"--ranks-per-host={per_host}"]
            for backend in BACKENDS:
                with self.subTest(words=words, backend=backend):
                    options = [f"--backend={backend}", "--json"]
                    plan = json.loads(self.succeed(COMMAND, "plan", *words, *options))
                    most = plan["most_per_rank"]
                    self.assertEqual(plan["steps"][0]["algorithm"], algorithm)
                    move = ["move", backend, side, columns, *f"{source},{target}".split(",")]
                    report = self.succeed(HOST, *move, ranks=ranks, env=self.hosts_of(per_host))
                    messages, sent, within, peak = np.loadtxt(report.splitlines(), dtype=int).T
                    self.assertEqual(messages.sum(), plan["message_count"])
                    self.assertEqual(messages.max(), most["messages_sent"])
                    self.assertEqual(within.sum(), plan["within_hosts"]["bytes"])
                    self.assertEqual((sent - within).sum(), plan["between_hosts"]["bytes"])
                    self.assertLessEqual(most["tensor_bytes"], peak.max())
                    self.assertLessEqual(peak.max(), most["peak_bytes"])
