"""Runs the project's programs in a scratch folder."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

HEAT = os.path.abspath("examples/heat/heat")
COMMAND = os.path.abspath("tools/cli/shardtensor")
HOST = os.path.abspath("tests/support/host_program")
LAUNCH = os.path.abspath("tests/support/launch.sh")


class ProgramTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def launch(self, *words, ranks=0, env=None):
        """Runs under mpirun, or directly if `ranks` is 0."""
        return subprocess.run(
            [LAUNCH, str(ranks), *map(str, words)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )

    def succeed(self, *words, **options):
        result = self.launch(*words, **options)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def refuse(self, *words, saying, **options):
        result = self.launch(*words, **options)
        self.assertEqual(result.returncode, 1, result.stderr)
        for text in saying:
            self.assertIn(text, result.stderr)
        return result.stderr
