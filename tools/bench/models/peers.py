"""Times PyTorch and NumPy on the cases in a report of model_bench, and prints the ratios.

Usage: peers.py REPORT. It runs in the folder that holds distilgpt2.
"""

import copy
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional

Run = Callable[[], torch.Tensor]
Operator = Callable[..., torch.Tensor]

ROUNDS = 11
TOKENS = (1024, 768)
VOCABULARY = 50257
OPERATOR_TARGET = 1.3
TARGETS = {
    "distilgpt2, one token in bfloat16": 1.0,
    "FNO layer and gradients, 1x32x512x512": 0.6,
    "sort, 16 million float32": 1.0,
}


def scrambled(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Returns the values that the function of this name in measuring.cc does."""
    bits = (np.arange(math.prod(shape), dtype=np.uint64) + (seed << 32)) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 32)) * 0xBF58476D1CE4E5B9
    return torch.from_numpy((bits >> 40) * 2.0**-22 - 2).float().reshape(shape)


def indices(shape: tuple[int, ...], bound: int) -> torch.Tensor:
    return ((scrambled(shape, 9).double() + 2) / 4 * bound).long()


def forward(fn: Operator, *operands: torch.Tensor) -> Run:
    return lambda: fn(*operands)


def in_bfloat16(fn: Operator, *shapes: tuple[int, ...]) -> Run:
    return forward(
        fn, *(scrambled(shape, seed + 1).bfloat16() for seed, shape in enumerate(shapes))
    )


def with_gradient(fn: Operator, shape: tuple[int, ...], *others: torch.Tensor) -> Run:
    x = scrambled(shape, 1).requires_grad_()
    gradient = scrambled(fn(x, *others).shape, 3)

    def run() -> torch.Tensor:
        x.grad = None
        fn(x, *others).backward(gradient)
        return x.grad

    return run


def layer_norm(x: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, row.shape, row, row)


def one_token(dtype: torch.dtype) -> Run:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilgpt2").to(dtype).eval()
    model.requires_grad_(False)
    earlier = model(indices((1, 64), VOCABULARY), use_cache=True).past_key_values
    token = indices((1, 1), VOCABULARY)

    def run() -> torch.Tensor:
        cache = copy.copy(earlier)
        cache.layers = [copy.copy(layer) for layer in earlier.layers]
        with torch.inference_mode():
            logits = model(token, past_key_values=cache, use_cache=True).logits
            logits.argmax().item()
        return logits

    return run


def gpt2_gradients(repeats_forward: bool) -> Run:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilgpt2").eval()
    ids = indices((257,), VOCABULARY)

    def loss() -> torch.Tensor:
        logits = model(ids[None, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.squeeze(0), ids[1:])

    kept = None if repeats_forward else loss()

    def run() -> torch.Tensor:
        model.zero_grad()
        (loss() if kept is None else kept).backward(retain_graph=not repeats_forward)
        return model.transformer.wte.weight.grad

    return run


def fno_layer() -> Run:
    field, modes = (1, 32, 512, 512), (32, 32, 32, 16)
    x, gradient = scrambled(field, 1).requires_grad_(), scrambled(field, 2)
    spectral = torch.complex(scrambled(modes, 3), scrambled(modes, 4)).requires_grad_()
    pointwise = (scrambled((32, 32, 1, 1), 5) / 8).requires_grad_()
    rows = torch.cat([torch.arange(16), torch.arange(512 - 16, 512)])

    def run() -> torch.Tensor:
        x.grad = spectral.grad = pointwise.grad = None
        low = torch.fft.rfft2(x)[..., :16][:, :, rows]
        mixed = torch.zeros(1, 32, 512, 16, dtype=low.dtype)
        mixed[:, :, rows] = torch.einsum("bixy,ioxy->boxy", low, spectral)
        y = torch.fft.irfft2(mixed, s=field[2:]) + functional.conv2d(x, pointwise)
        functional.gelu(y).backward(gradient)
        return x.grad

    return run


def numpy_sort() -> Run:
    x = scrambled((16000000,), 1).numpy()
    return lambda: torch.from_numpy(np.sort(x)[:4000000])


CASES: dict[str, Callable[[], Run]] = {
    "bfloat16 linear, 1x768 by 3072x768": lambda: in_bfloat16(
        functional.linear, (1, 768), (3072, 768)
    ),
    "bfloat16 linear, 256x768 by 3072x768": lambda: in_bfloat16(
        functional.linear, (256, 768), (3072, 768)
    ),
    "cast to bfloat16": lambda: scrambled(TOKENS, 1).bfloat16,
    "bfloat16 add": lambda: in_bfloat16(torch.add, TOKENS, TOKENS),
    "bfloat16 gelu": lambda: in_bfloat16(functional.gelu, TOKENS),
    "bfloat16 layer_norm": lambda: in_bfloat16(layer_norm, TOKENS, (768,)),
    "pow(x, 3)": lambda: forward(lambda x: x**3, scrambled(TOKENS, 1)),
    "pow(x, -0.5)": lambda: forward(lambda x: x**-0.5, scrambled(TOKENS, 1) + 3),
    "erf": lambda: scrambled(TOKENS, 1).erf,
    "clip": lambda: forward(lambda x: x.clip(-1, 1), scrambled(TOKENS, 1)),
    "normal": lambda: forward(lambda: torch.randn(TOKENS)),
    "argmax, 256x50257": lambda: forward(lambda x: x.argmax(1), scrambled((256, VOCABULARY), 1)),
    "index_select, a million rows of 3": lambda: forward(
        lambda x, index: x.index_select(0, index),
        scrambled((100000, 3), 1),
        indices((1000000,), 100000),
    ),
    "cross_entropy and gradient, 256x50257": lambda: with_gradient(
        functional.cross_entropy, (256, VOCABULARY), indices((256,), VOCABULARY)
    ),
    "softmax and gradient": lambda: with_gradient(lambda x: x.softmax(1), TOKENS),
    "silu and gradient": lambda: with_gradient(functional.silu, TOKENS),
    "layer_norm and gradients": lambda: with_gradient(
        layer_norm, TOKENS, scrambled((768,), 2).requires_grad_()
    ),
    "distilgpt2, one token in float32": lambda: one_token(torch.float32),
    "distilgpt2, one token in bfloat16": lambda: one_token(torch.bfloat16),
    "distilgpt2, 256 tokens and gradients": lambda: gpt2_gradients(repeats_forward=True),
    "distilgpt2, backward on 256 tokens": lambda: gpt2_gradients(repeats_forward=False),
    "FNO layer and gradients, 1x32x512x512": fno_layer,
    "attention of one query on 8,192 keys": lambda: forward(
        functional.scaled_dot_product_attention,
        scrambled((1, 12, 1, 64), 1),
        scrambled((1, 12, 8192, 64), 2),
        scrambled((1, 12, 8192, 64), 3),
    ),
    "sort, 16 million float32": numpy_sort,
}


def median_seconds(run: Run) -> float:
    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    calls = min(max(int(0.02 / sample(1)), 1), 1000)
    return statistics.median(sample(calls) for _ in range(ROUNDS))


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path = Path(sys.argv[1])
    report = json.loads(path.read_text())
    for title, figures in report.items():
        kind, name = title.split(": ")
        torch.set_num_threads(1 if kind == "one thread" else 2)
        run = CASES[name]()
        checksum = run().detach().double().abs().sum().item()
        # Random draws agree only on average, and bfloat16 has three digits.
        tolerance = 2e-2 if "bfloat16" in name or name == "normal" else 1e-4
        if not math.isclose(checksum, figures["checksum"], rel_tol=tolerance):
            raise RuntimeError(f"{name}: the checksum is {checksum}, not {figures['checksum']}")
        peer = "NumPy" if name.startswith("sort") else "PyTorch"
        figures[peer] = median_seconds(run)
        ratio = figures["ours"] / figures[peer]
        line = f"{name:44} {ratio:.2f} of {peer} ({figures[peer] * 1e3:.3f} ms)"
        if target := OPERATOR_TARGET if kind == "one thread" else TARGETS.get(name):
            line += f"   target {target} {'met' if ratio <= target else 'MISSED'}"
        print(line, flush=True)
    path.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
