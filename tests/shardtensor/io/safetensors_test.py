"""Exchanges files with the safetensors library, in both directions."""

import json
import os
from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, IO, ProgramTest

PYTHON = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor/formats/bin/python"
TOOLS = os.path.abspath("tests/shardtensor/io/safetensors_tools.py")
INDEX = "snapshots/main/model.safetensors.index.json"


class SafetensorsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        if not PYTHON.exists():
            self.skipTest("tools/test could not install safetensors")
        self.causes = json.loads(self.succeed(PYTHON, "-I", TOOLS, "write"))

    def test_states_and_modules_go_there_and_back_with_the_same_bits(self):
        pairs = []
        for ranks in (1, 3):
            words = []
            for how, source, expected in [
                ("state", "all.safetensors", "all.safetensors"),
                ("state", INDEX, "all.safetensors"),
                ("bfloat16", "narrow.safetensors", "narrow.safetensors"),
                ("float32", "narrow.safetensors", "wide.safetensors"),
            ]:
                pairs += [expected, f"out{len(pairs)}.safetensors"]
                words += [how, source, pairs[-1]]
            self.succeed(IO, "weights", *words, ranks=ranks)
        self.succeed(PYTHON, "-I", TOOLS, "compare", *pairs)

    def test_inspect_and_convert_read_sound_files_and_refuse_what_the_library_refuses(self):
        listing = self.succeed(COMMAND, "inspect", "all.safetensors")
        self.assertIn("bfloat16 [5, 7]", listing)
        self.assertIn(r'"note":"a \"text\""', listing)
        self.succeed(COMMAND, "convert", INDEX, "all.zarr", ranks=3)
        for source, member in [("all.zarr", "large"), ("all.safetensors", "float16")]:
            self.succeed(COMMAND, "convert", source, "o.npy", "--member", member)
            found, expected = (np.load(self.folder / f"{name}.npy") for name in ("o", member))
            np.testing.assert_array_equal(found, expected, strict=True)

        self.assertIn("F8_E4M3", self.launch(COMMAND, "inspect", "float8.safetensors").stdout)
        words = [COMMAND, "convert", "float8.safetensors", "o.npy", "--member"]
        self.succeed(*words, "plain")
        self.refuse(*words, "narrow", saying=["narrow", "F8_E4M3"])
        for number, cause in enumerate(self.causes):
            name = f"damaged{number}.safetensors"
            self.refuse(COMMAND, "inspect", name, saying=[name, cause])
