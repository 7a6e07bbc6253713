"""Runs the GPT-2 example on a tiny random model, beside the same model in plain NumPy."""

import json

import numpy as np

from tests.support.programs import GPT2, ProgramTest

CONFIG = {"vocab_size": 37, "n_positions": 16, "n_embd": 20, "n_layer": 2, "n_head": 4}
PROMPT = [3, 36, 0, 17, 17]
TOKENS = "--tokens=" + ",".join(map(str, PROMPT))


def random_weights():
    width = CONFIG["n_embd"]
    shapes = {
        "wte.weight": (CONFIG["vocab_size"], width),
        "wpe.weight": (CONFIG["n_positions"], width),
    }
    layers = {"ln_f": (width,)}
    for block in range(CONFIG["n_layer"]):
        layers |= {
            f"h.{block}.ln_1": (width,),
            f"h.{block}.attn.c_attn": (width, 3 * width),
            f"h.{block}.attn.c_proj": (width, width),
            f"h.{block}.ln_2": (width,),
            f"h.{block}.mlp.c_fc": (width, 4 * width),
            f"h.{block}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(3)
    return {name: random.normal(0, 0.5, shape).astype("<f4") for name, shape in shapes.items()}


def write_safetensors(path, arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def plain_logits(weights, ids):
    def norm(x, name):
        z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return z * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids].astype(float) + weights["wpe.weight"][: len(ids)]
    for block in range(CONFIG["n_layer"]):
        fused = layer(norm(x, f"h.{block}.ln_1"), f"h.{block}.attn.c_attn")
        q, k, v = fused.reshape(len(ids), 3, CONFIG["n_head"], -1).transpose(1, 2, 0, 3)
        powers = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])))
        mixed = powers / powers.sum(-1, keepdims=True) @ v
        x = x + layer(mixed.swapaxes(0, 1).reshape(x.shape), f"h.{block}.attn.c_proj")
        h = layer(norm(x, f"h.{block}.ln_2"), f"h.{block}.mlp.c_fc")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = x + layer(h, f"h.{block}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


class Gpt2Test(ProgramTest):
    def setUp(self):
        super().setUp()
        self.weights = random_weights()
        self.write_config()
        write_safetensors(self.folder / "model.safetensors", self.weights)

    def write_config(self, **changes):
        (self.folder / "config.json").write_text(json.dumps(CONFIG | changes))

    def run_model(self, *options, ranks):
        words = [GPT2, "--model=.", TOKENS, "--generate=11", "--logits=logits.npy", *options]
        tokens = json.loads(f"[{self.succeed(*words, ranks=ranks)}]")
        return np.load(self.folder / "logits.npy"), tokens

    def test_logits_and_greedy_tokens_match_numpy_on_any_number_of_ranks(self):
        ids = list(PROMPT)
        while len(ids) < CONFIG["n_positions"]:
            ids.append(int(plain_logits(self.weights, ids)[-1].argmax()))
        self.assertGreater(len(set(ids[len(PROMPT) :])), 1)
        # With 5 ranks, one has no head.
        for ranks in (0, 2, 3, 5):
            logits, tokens = self.run_model(ranks=ranks)
            np.testing.assert_allclose(logits, plain_logits(self.weights, PROMPT), atol=2e-5)
            self.assertEqual(PROMPT + tokens, ids)

    def test_an_older_file_loads_in_bfloat16(self):
        arrays = {f"transformer.{name}": array for name, array in self.weights.items()}
        arrays["transformer.h.0.attn.bias"] = np.ones((1, 1, 16, 16), "<f4")
        write_safetensors(self.folder / "model.safetensors", arrays)
        logits, _ = self.run_model("--dtype=bfloat16", "--backend=mpi", ranks=3)
        expected = plain_logits(self.weights, PROMPT)
        # bfloat16 has 8 significant bits, and each block rounds a dozen results.
        self.assertLess(np.linalg.norm(logits - expected) / np.linalg.norm(expected), 8 * 2**-8)

    def test_mistakes_are_named(self):
        self.refuse(GPT2, "--model=.", "--tokens=1,37", saying=['"37"', "0 to 36"], ranks=2)
        self.refuse(GPT2, "--model=.", TOKENS, saying=["at most 16 tokens"])
        self.refuse(GPT2, "--model=absent", TOKENS, saying=["absent/config.json"])
        for changes, words in [
            ({"n_layer": 1}, "also has the tensor h.1."),
            ({"n_layer": 3}, "lacks the tensor h.2."),
            ({"n_head": 0}, "n_head is 0"),
            ({"activation_function": "relu"}, "activation_function"),
        ]:
            self.write_config(**changes)
            self.refuse(GPT2, "--model=.", TOKENS, "--generate=1", saying=[words])
