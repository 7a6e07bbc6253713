"""Compares the GPT-2 example with PyTorch on distilbert/distilgpt2, which tools/test downloads."""

import json
import os
from pathlib import Path

import numpy as np

from tests.support.programs import GPT2, ProgramTest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor"
PYTHON = CACHE / "transformers/bin/python"
MODEL = CACHE / "distilgpt2"
# This is "The quick brown fox jumps over the lazy dog and".
PROMPT = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 290]
REFERENCE = f"""
import sys, numpy, torch, transformers
model = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1]).eval()
ids = torch.tensor([{PROMPT}])
numpy.save("expected.npy", model(ids).logits[0].detach())
for _ in range(30):
    ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
print(ids[0].tolist())
"""


class Distilgpt2Test(ProgramTest):
    def test_logits_and_greedy_tokens_are_those_of_pytorch(self):
        if not (MODEL / "model.safetensors").exists():
            self.skipTest("tools/test --config=extended could not download the model")
        ids = json.loads(self.succeed(PYTHON, "-I", "-c", REFERENCE, MODEL))
        expected = np.load(self.folder / "expected.npy")
        words = [GPT2, "--model", MODEL, f"--tokens={PROMPT}", "--generate=30", "--logits=got.npy"]
        for ranks in (1, 2, 3):
            self.assertEqual(PROMPT + json.loads(f"[{self.succeed(*words, ranks=ranks)}]"), ids)
            # The logits are about -100, where float32 has steps of 8e-6.
            np.testing.assert_allclose(np.load(self.folder / "got.npy"), expected, atol=1e-3)
