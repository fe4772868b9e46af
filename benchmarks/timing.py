"""How a job and its peers are measured."""

import ctypes
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from bnnadv import products

PATIENCE = 1.5  # seconds; a peer's loop that would take longer is timed in part


@dataclass(frozen=True)
class Loop:
    """A peer that repeats one pass: ``run(repeats, batch)``. It gets the best of ``batches``."""

    run: Callable[[int, int], Any]
    repeats: int
    batches: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """``check`` compares our result with a peer's, to show that both compute the same thing."""

    ours: Callable[[], Any]
    peers: Mapping[str, Loop | Callable[[], Any]] = field(default_factory=dict)
    check: Callable[[Any, Any], str] = lambda ours, theirs: ""
    external: bool = False  # runs in another process, and returns its peak memory in MB


Jobs = Iterator[tuple[str, Callable[[], Job]]]


def timed(run: Callable[[], Any], budget: float = 0.6) -> tuple[float, Any]:
    """The best time of the runs that fit in ``budget`` seconds, and the last result."""
    times: list[float] = []
    while sum(times) <= budget and len(times) < 20:
        begun = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - begun)
    return min(times), result


def matrix_rate() -> float:
    """Operations a second, in the faster of torch's two float32 matrix products."""
    a = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(timed(partial(product, a, a))[0] for product in (torch.mm, products.linear))


def _peer(peer: Loop | Callable[[], Any]) -> tuple[float, Any, bool]:
    """Its time, its result, and whether the time was extended along the line through two shorter runs."""
    if not isinstance(peer, Loop):
        return *timed(peer), False
    one, batch = min((timed(partial(peer.run, 1, size), 0.2)[0], size) for size in peer.batches)
    repeats = min(peer.repeats, max(4, int(PATIENCE / one)))
    seconds, result = timed(partial(peer.run, repeats, batch))
    if repeats == peer.repeats:
        return seconds, result, False
    return one + (seconds - one) * (peer.repeats - 1) / (repeats - 1), result, True


def _operations(run: Callable[[], Any]) -> int:
    dense = {torch.ops.mkldnn._linear_pointwise: lambda h, weight, *_, **__: 2 * torch.Size(h).numel() * weight[0]}
    counter = FlopCounterMode(display=False, custom_mapping=dense)
    counter.mod_tracker = _Untracked()  # type: ignore[assignment]
    with counter:
        run()
    return counter.get_total_flops()


class _Untracked:
    """In place of the counter's module hooks, which cannot follow ``autograd.grad``."""

    parents = frozenset({"Global"})

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


def _megabytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def row(name: str, job: Job, rate: float) -> str:
    """A row of the Markdown table. The first run of ours counts its operations and warms it up. Linux only."""
    if job.external:
        seconds, peak = timed(job.ours)
        return f"| {name} | {_duration(seconds)} | | | | | {peak:.0f} | |"
    operations = _operations(job.ours)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _megabytes("VmRSS")
    seconds, ours = timed(job.ours)
    own = f"{operations / seconds / rate:.0%} | {_megabytes('VmHWM') - before:.0f}"
    peers = {peer: _peer(run) for peer, run in job.peers.items()}
    if not peers:
        return f"| {name} | {_duration(seconds)} | | | | {own} | |"
    best = min(peers, key=lambda peer: peers[peer][0])
    theirs, result, extended = peers[best]
    against = f"{best} | {_duration(theirs)}{'*' * extended} | {theirs / seconds:.1f}x"
    return f"| {name} | {_duration(seconds)} | {against} | {own} | {job.check(ours, result)} |"
