"""Runs the project's programs in a scratch folder."""

import os
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

HEAT = os.path.abspath("examples/heat/heat")
CAVITY = os.path.abspath("examples/cavity/cavity")
GRAY_SCOTT = os.path.abspath("examples/gray_scott/gray_scott")
TAYLOR_GREEN = os.path.abspath("examples/taylor_green/taylor_green")
PINN = os.path.abspath("examples/pinn/pinn")
INVERSE_HEAT = os.path.abspath("examples/inverse_heat/inverse_heat")
NPB_FT = os.path.abspath("examples/npb_ft/npb_ft")
PARTICLES = os.path.abspath("examples/particles/particles")
FITS = os.path.abspath("examples/fits/fits")
FILM = os.path.abspath("examples/film/film")
GPVAE = os.path.abspath("examples/gpvae/gpvae")
SURROGATE = os.path.abspath("examples/surrogate/surrogate")
GPT2 = os.path.abspath("examples/gpt2/gpt2")
FNO = os.path.abspath("examples/fno/fno")
EMBED = os.path.abspath("examples/embed/embed")
COMMAND = os.path.abspath("tools/cli/shardtensor")
HOST = os.path.abspath("tests/support/host_program")
IO = os.path.abspath("tests/support/io_program")
SERIES = os.path.abspath("tests/support/series_program")
LIMITED = os.path.abspath("tests/support/limit_program")
CASES = os.path.abspath("tests/cases")
DENY = os.path.abspath("tests/support/deny.py")
FAULTY = os.path.abspath("tests/support/fault_program")
BRIDGE = os.path.abspath("tests/support/libdlpack_bridge.so")
LAUNCH = os.path.abspath("tests/support/launch.sh")
BACKENDS = ("gloo", "mpi")
IS_SANITIZED = "ASAN_OPTIONS" in os.environ
PATIENCE = 240


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def finish(process):
    output, errors = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


class ProgramTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def start(self, *words, ranks=0, env=None, folder=None):
        """Starts under mpirun, or directly if `ranks` is 0."""
        process = subprocess.Popen(
            [LAUNCH, str(ranks), *map(str, words)],
            cwd=folder or self.folder,
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self.addCleanup(process.kill)
        return process

    def start_rank(self, rank, size, *words, env=None, folder=None):
        """Starts one process of a job that has no MPI."""
        place = {"RANK": str(rank), "WORLD_SIZE": str(size), "SHARDTENSOR_RENDEZVOUS": "meeting"}
        return self.start(*words, env={**place, **(env or {})}, folder=folder)

    def hosts_of(self, ranks):
        """The variables that give each so many ranks under mpirun a host of their own."""
        if self.launch("unshare", "--map-root-user", "--uts", "hostname", "a").returncode:
            self.skipTest("namespaces are not allowed here")
        return {"SHARDTENSOR_TEST_RANKS_PER_HOST": str(ranks)}

    def launch(self, *words, **options):
        return finish(self.start(*words, **options))

    def launch_without_mpi(self, *words, ranks, env=None):
        """The result of each rank."""
        started = [self.start_rank(rank, ranks, *words, env=env) for rank in range(ranks)]
        return [finish(process) for process in started]

    def succeed(self, *words, **options):
        return self.check_success(self.launch(*words, **options))

    def refuse(self, *words, saying, **options):
        return self.check_refusal(self.launch(*words, **options), saying)

    def check_success(self, result):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def check_refusal(self, result, saying):
        self.assertEqual(result.returncode, 1, result.stderr)
        for text in saying:
            self.assertIn(text, result.stderr)
        return result.stderr
