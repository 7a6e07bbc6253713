import json
import os

from tests.support.programs import BACKENDS, FAULTY, HOST, ProgramTest, finish, wait_until


class TraceTest(ProgramTest):
    def events(self, path, category):
        events = json.loads((self.folder / path).read_bytes())["traceEvents"]
        return [event for event in events if event["cat"] == category]

    def test_operations_plans_and_bytes(self):
        for backend in BACKENDS:
            env = {"SHARDTENSOR_TRACE": f"new/{backend} %s"}
            output = self.succeed(HOST, "tour", backend, "x", ranks=3, env=env)
            for rank, neighbors in enumerate([1, 2, 1]):
                path = f"new/{backend} %s/rank-{rank}.json"
                calls = self.events(path, "operation")
                # The tensor is 6x6 of float64, and each peer gets a 2x2 block, a partial sum, or a
                # row.
                self.assertEqual(
                    [(call["name"], call["args"]["bytes_sent"]) for call in calls],
                    [("DeviceMesh", 0)]
                    + [("redistribute", 64), ("sum", 16)] * 2
                    + [("with_halo", 48 * neighbors), ("exchange_halo", 48 * neighbors)],
                )
                self.assertEqual({(call["ph"], call["pid"]) for call in calls}, {("X", rank)})
                total = self.events(path, "traffic")[-1]["args"]["sent"]
                self.assertIn(f"rank {rank} sent {total}\n", output)

                first, again = self.events(path, "plan")[:2]
                self.assertEqual([first["args"]["cache"], again["args"]["cache"]], ["miss", "hit"])
                self.assertEqual(first["args"]["to"], "[Shard(1)], dimension 1 cut 2+2+2")
                self.assertEqual(first["args"]["sends"], 2)
                self.assertLessEqual(calls[1]["ts"], first["ts"])
                self.assertLessEqual(first["ts"], calls[1]["ts"] + calls[1]["dur"])

    def test_names_stay_text_and_earlier_traces_stay(self):
        name = 'a"},\\\n\x01é'
        for axis in (name, os.fsdecode(b"\xff")):
            self.succeed(HOST, "tour", "gloo", axis, env={"SHARDTENSOR_TRACE": "."})
        self.assertIn(name, self.events("rank-0.json", "operation")[1]["args"]["on"])
        self.assertIn("\ufffd", self.events("rank-0.2.json", "operation")[1]["args"]["on"])

    def test_a_job_that_is_killed_while_it_hangs_shows_where(self):
        env = {"SHARDTENSOR_TRACE": "."}
        started = [self.start_rank(r, 2, FAULTY, "skip", "gloo", 100, env=env) for r in range(2)]
        trace = self.folder / "rank-0.json"
        wait_until(lambda: trace.exists() and '"name":"sum"' in trace.read_text())
        for process in started:
            process.kill()
            finish(process)
        wait = self.events(trace, "wait")[-1]
        self.assertEqual((wait["name"], wait["args"]), ("sum", {"for_rank": 1}))

    def test_a_folder_that_one_rank_cannot_write_is_an_error_on_all(self):
        (self.folder / "file").touch()
        started = [
            self.start_rank(rank, 2, HOST, "tour", "gloo", "x", env={"SHARDTENSOR_TRACE": folder})
            for rank, folder in enumerate(["good", "file/traces"])
        ]
        for process in started:
            self.check_refusal(finish(process), ["SHARDTENSOR_TRACE", "file/traces"])
