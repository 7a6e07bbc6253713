import json
import re
from pathlib import Path

from tests.support.programs import COMMAND, ProgramTest

SCALING = Path("docs/scaling.md").absolute()


class CommandTest(ProgramTest):
    def plan(self, shape, mesh, source, target, *more):
        words = ["--shape", shape, "--mesh", mesh, "--from", source, "--to", target]
        return self.succeed(COMMAND, "plan", *words, *more)

    def test_bytes_moved_are_what_ranks_need_and_lack(self):
        for source, target, expected in [
            ("S0,S1", "S1,S0", 9216),
            ("S0,S0", "S1,S1", 13824),
            ("S0,R", "R,S0", 18432),
            ("R,R", "S0,S1", 0),
        ]:
            plan = json.loads(
                self.plan("48x48", "2x2", source, target, "--dtype=float64", "--json")
            )
            self.assertEqual(plan["bytes_moved"], expected)
            listed = [message for step in plan["steps"] for message in step["messages"]]
            self.assertEqual(sum(message["bytes"] for message in listed), expected)

    def test_json_has_every_ranks_boxes(self):
        plan = json.loads(self.plan("5x2", "3", "S0", "S-1", "--json"))
        boxes = [(box["offset"], box["shape"]) for box in plan["source_boxes"]]
        self.assertEqual(boxes, [([0, 0], [2, 2]), ([2, 0], [2, 2]), ([4, 0], [1, 2])])
        self.assertEqual([box["shape"] for box in plan["target_boxes"]], [[5, 1], [5, 1], [5, 0]])

    def test_text_draws_holders_and_lists_steps(self):
        text = self.plan("48x48", "2x2", "S0,R", "S1,S0")
        self.assertRegex(text, r"24:48 \| 2,3 +\|")
        self.assertRegex(text, r"24:48 \| 1 +\| 3 +\|")
        self.assertIn("Total: 2 messages, 4,608 bytes", text)
        # A reduce-scatter and an all-gather each move (ranks - 1) times the tensor.
        text = self.plan("1000x1000", "4", "P(max)", "R")
        self.assertRegex(text, r"Step 1: .* max \(12 messages, 12,000,000 bytes\)")
        self.assertRegex(text, r"Step 2: .* \(12 messages, 12,000,000 bytes\)")

    def test_the_backend_decides_whose_collective_runs(self):
        for backend, words in [("mpi", "MPI_Iallreduce"), ("nccl", "ncclAllReduce")]:
            options = ["--ranks-per-host=4", "--backend", backend]
            self.assertIn(words, self.plan("1000x1000", "8", "P", "R", *options))

    def test_the_page_on_scaling_has_the_figures_that_plan_prints(self):
        rows = re.findall(r"(?m)^\| `(--shape .*)` \| (.*) \|$", SCALING.read_text())
        self.assertEqual(len(rows), 12)
        for options, figures in rows:
            words = [*options.split(), "--ranks-per-host=64", "--json"]
            plan = json.loads(self.succeed(COMMAND, "plan", *words))
            most = plan["most_per_rank"]
            counted = [
                plan["steps"][0]["algorithm"],
                f"{plan['message_count']:,}",
                f"{most['messages_sent']:,}",
                f"{plan['within_hosts']['bytes'] / 2**30:,.1f}",
                f"{plan['between_hosts']['bytes'] / 2**30:,.1f}",
                f"{most['peak_bytes'] / 2**20:,.0f}",
            ]
            self.assertEqual(figures.split(" | "), counted, options)

    def test_large_mesh_prints_a_short_report(self):
        text = self.plan("65536x65536", "256x256", "S0,S1", "S1,S0")
        self.assertLess(len(text.splitlines()), 120)
        self.assertIn("Total: 65,280 messages", text)

    def test_bad_plans_name_the_option_and_the_remedy(self):
        good = {"--shape": "4x4", "--mesh": "2", "--from": "S0", "--to": "R"}
        for option, value, saying in [
            ("--shape", "4xfour", ["--shape", "4xfour"]),
            ("--shape", "9999999999x9999999999", ["overflows"]),
            ("--mesh", "0", ["--mesh", "1 or more"]),
            ("--from", "S2", ["--from", "dimension 2", "-2 to 1"]),
            ("--to", "R,R", ["--to", "2 placements", "one per mesh axis"]),
            ("--to", "Q", ["--to", "Q", "S0"]),
            ("--dtype", "real", ["real", "float32"]),
            ("--rounds", "3", ["unknown option"]),
            ("--ranks-per-host", "0", ["--ranks-per-host", "1 or more"]),
        ]:
            with self.subTest(option=option, value=value):
                words = [word for pair in {**good, option: value}.items() for word in pair]
                self.refuse(COMMAND, "plan", *words, saying=saying)
        vast = ["--shape=65536x65536", "--mesh=65536", "--from=S0", "--to=S1"]
        self.refuse(COMMAND, "plan", *vast, saying=["smaller --mesh"])
        self.refuse(COMMAND, "frob", saying=["frob", "usage"])
        self.assertIn("--dtype", self.succeed(COMMAND, "plan", "--help"))

    def test_bench_checks_and_times_every_variant(self):
        words = ["bench", "--size", 512, "--rounds", 1, "--only", "512x", "--report", "times.json"]
        self.assertEqual(self.succeed(COMMAND, *words, ranks=2).count("ratio"), 11)
        times = json.loads((self.folder / "times.json").read_text())
        variants = {"ours on MPI", "ours on Gloo", "plain MPI", "plain Gloo", "floor"}
        self.assertEqual(set(times["P to R, 512x512 float32"]), variants)
        words = ["bench", "--sweep", "--size", 8, "--rounds", 1]
        self.assertEqual(self.succeed(COMMAND, *words, ranks=2).count("ratio"), 4 * 3 * 2 * 2)
        for only, comparisons in (("heat", 4), ("wave", 4), ("matmul", 1), ("fftn", 2), ("8x8", 4)):
            words = ["bench", "--size", 600, "--rounds", 1, "--only", only]
            self.assertEqual(self.succeed(COMMAND, *words, ranks=3).count("ratio"), comparisons)
        for only, comparisons in (
            ("conv", 3),
            ("attention", 4),
            ("knn", 1),
            ("FITS", 2),
            ("U-Net", 3),
        ):
            words = ["bench", "--size", 200, "--rounds", 1, "--only", only]
            self.assertEqual(self.succeed(COMMAND, *words, ranks=3).count("ratio"), comparisons)
        self.refuse(COMMAND, "bench", saying=["mpirun -n 2"])
