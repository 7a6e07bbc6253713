"""Times PyTorch's DDP on the training cases in a report of `shardtensor bench`, on 2 ranks."""

import math
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from report import add_figures, read_report
from torch import nn
from torch.nn import functional

RANKS = 2
WARM_UP_ROUNDS = 2
ROUNDS = 11
# Each target is the highest allowed ratio of our time on Gloo to DDP's.
TARGETS = {"FITS epoch, 7x8640 float32": 0.7, "U-Net step, 8x1x128x128 float32": 1.0}
LOOK_BACK, HORIZON, CUT_OFF, BATCH = 360, 96, 106, 128
LENGTH = LOOK_BACK + HORIZON
WIDTH = 16

Run = Callable[[], None]


def wave(shape: list[int], pace: float) -> torch.Tensor:
    position = torch.arange(math.prod(shape), dtype=torch.float64).reshape(shape)
    return torch.sin(pace * position + 0.3 * (position * position % 1009)).float()


class Fits(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(CUT_OFF, CUT_OFF * LENGTH // LOOK_BACK, dtype=torch.complex64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean = x.mean(-1, keepdim=True)
        deviation = (x.var(-1, keepdim=True) + 1e-5).sqrt()
        low = torch.fft.rfft((x - mean) / deviation)[..., :CUT_OFF]
        whole = torch.fft.irfft(self.layer(low), LENGTH)
        return LENGTH / LOOK_BACK * whole[..., LOOK_BACK:] * deviation + mean


def block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        widths = [WIDTH, 2 * WIDTH, 4 * WIDTH]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[1::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[1::-1])
        self.head = nn.Conv2d(WIDTH, 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for down in self.down:
            skips.append(down(functional.max_pool2d(skips[-1], 2) if skips else x))
        y = skips.pop()
        for widen, up in zip(self.widen, self.up, strict=True):
            y = up(torch.cat([skips.pop(), widen(y)], 1))
        return self.head(y)


class Trainer:
    def __init__(self, module: nn.Module) -> None:
        for tensor in module.state_dict().values():
            scale = 0.5 if tensor.ndim == 1 else tensor[0].numel() ** -0.5
            tensor.copy_(wave(tensor.shape, 1) * scale)
        self.model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        is_real = not any(tensor.is_complex() for tensor in module.parameters())
        self.adam = torch.optim.Adam(module.parameters(), 5e-4, fused=is_real)
        self.losses: list[float] = []

    def step(self, x: torch.Tensor, target: torch.Tensor) -> None:
        loss = functional.mse_loss(self.model(x), target)
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.losses.append(loss.item())


def fits_epochs(shape: list[int]) -> list[tuple[Trainer, Run]]:
    trainer = Trainer(Fits())
    windows = wave(shape, 0.26).unfold(1, LENGTH, 1).transpose(0, 1)
    order = torch.arange(len(windows) // BATCH * BATCH) * 7919 % len(windows)
    own = order.reshape(-1, RANKS, BATCH // RANKS)[:, dist.get_rank()]

    def run() -> None:
        for starts in own:
            batch = windows[starts]
            trainer.step(batch[..., :LOOK_BACK], batch[..., LOOK_BACK:])

    return [(trainer, run)]


def unet_steps(shape: list[int]) -> list[tuple[Trainer, Run]]:
    def in_format(layout: torch.memory_format) -> tuple[Trainer, Run]:
        trainer = Trainer(UNet().to(memory_format=layout))
        x = wave(shape, 0.1).chunk(RANKS)[dist.get_rank()].contiguous(memory_format=layout)
        target = x * x
        return trainer, lambda: trainer.step(x, target)

    return [in_format(torch.contiguous_format), in_format(torch.channels_last)]


def median_time(trainer: Trainer, run: Run, third_loss: float) -> float:
    samples: list[float] = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        run()
        seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        samples.append(seconds.item())
    loss = torch.tensor(trainer.losses[2] / RANKS)
    dist.all_reduce(loss)
    if not math.isclose(loss.item(), third_loss, rel_tol=1e-3):
        raise RuntimeError(f"DDP's third loss is {loss.item()}, and ours is {third_loss}")
    return statistics.median(samples[WARM_UP_ROUNDS:])


def run_rank(rank: int, store: str, report: dict[str, dict[str, float]]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    makers = {"FITS epoch": fits_epochs, "U-Net step": unet_steps}
    for name, times in report.items():
        case = re.fullmatch(r"(.*), ([\dx]+) float32", name)
        if case is None or case[1] not in makers:
            continue
        ways = makers[case[1]]([int(extent) for extent in case[2].split("x")])
        seconds = min(median_time(*way, times["third loss"]) for way in ways)
        ratios = {who: own / seconds for who, own in times.items() if who.startswith("ours")}
        line = "".join(f"   {who} over it {ratio:.2f}" for who, ratio in ratios.items())
        if name in TARGETS:
            is_met = ratios["ours on Gloo"] <= TARGETS[name]
            line += f"   target {TARGETS[name]} {'met' if is_met else 'MISSED'}"
        if rank == 0:
            add_figures(sys.argv[1], name, {"DDP": seconds})
            print(f"{name}\n  DDP {seconds * 1e3:.1f} ms{line}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # The interpreter's own exit can wait for ever on one of Gloo's threads.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", read_report(sys.argv[1]))
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=RANKS)
