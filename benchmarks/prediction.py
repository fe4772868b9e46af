"""Prediction and detection with 100 draws, the time to sample included."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

import bnnadv
from benchmarks import twins
from benchmarks.timing import Job, Jobs, Loop

DRAWS = 100
SIZES = (1, 32, 1000, 10_000)


def loop(net: Callable[[Tensor], Tensor], x: Tensor, draws: int = DRAWS) -> Loop:
    """Mean probabilities, from one pass for each draw."""

    @torch.inference_mode()
    def run(repeats: int, batch: int) -> Tensor:
        return torch.cat(
            [torch.stack([net(part) for _ in range(repeats)]).softmax(-1).mean(0) for part in x.split(batch)]
        )

    return Loop(run, draws, batches(len(x)))


def batches(inputs: int) -> tuple[int, ...]:
    return tuple({min(inputs, size) for size in (128, 1000, 5000)})


def agreement(ours: Tensor, theirs: Tensor) -> str:
    return f"{(ours.argmax(1) == theirs.argmax(1)).float().mean():.1%} same labels"


def cached(net: nn.Module) -> nn.Module:
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule

    return MCCachingModule(MCDropoutModule(net)).eval()


def _job(model: bnnadv.Posterior, x: Tensor, peers: dict[str, Any], draws: int = DRAWS) -> Job:
    return Job(lambda: bnnadv.predict(model, x, draws).probs, peers, agreement)


def dropout(count: int, peer: str, layout: torch.memory_format = torch.contiguous_format) -> Job:
    x, layers = twins.digits(count)[0], twins.network("dropout", layout).layers
    return _job(twins.ours("dropout"), x, {peer: loop(cached(layers) if peer == "baal cache" else layers, x)})


def bbb(count: int, wrapped: bool = False) -> Job:
    x = twins.digits(count)[0]
    model = bnnadv.wrap(twins.bbb("torchbnn")) if wrapped else twins.ours("bbb")
    return _job(model, x, {library: loop(twins.bbb(library), x) for library in ("torchbnn", "bayesian-torch")})


def sampled(count: int, name: str) -> Job:
    x = twins.digits(count)[0]
    return _job(twins.ours(name), x, {"loop over weights": loop(twins.plain(name), x)})


def ensemble(count: int) -> Job:
    x, nets = twins.digits(count)[0], [twins.network("cnn").layers for _ in range(5)]
    peer = loop(lambda part: torch.stack([net(part) for net in nets]).mean(0), x, 1)
    return _job(bnnadv.ensemble(nets), x, {"loop over members": peer})


def _pyro_mlp(x: Tensor, y: Tensor | None = None) -> None:
    first = pyro.sample("first", dist.Normal(torch.zeros(784, 50), 1).to_event(2))
    second = pyro.sample("second", dist.Normal(torch.zeros(50, 10), 1).to_event(2))
    logits = pyro.deterministic("logits", (x.flatten(1) @ first).relu() @ second)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Categorical(logits=logits), obs=y)


def from_pyro(count: int) -> Job:
    (x, y), guide = twins.digits(count), AutoNormal(_pyro_mlp, init_loc_fn=pyro.infer.autoguide.init_to_sample)
    pyro.clear_param_store()
    guide(x, y)

    def predictive(repeats: int, batch: int) -> Tensor:
        run = Predictive(_pyro_mlp, guide=guide, num_samples=repeats, return_sites=["logits"])
        return torch.cat(
            [run(part)["logits"].view(repeats, len(part), -1).softmax(-1).mean(0) for part in x.split(batch)]
        )

    return _job(bnnadv.from_pyro(_pyro_mlp, guide), x, {"Pyro Predictive": Loop(predictive, DRAWS, batches(count))})


def detection(count: int) -> Job:
    x, net = twins.digits(count)[0], twins.network("dropout").layers
    detector = bnnadv.Detector.fit(twins.ours("dropout"), bnnadv.data.load().reference)

    @torch.inference_mode()
    def bald(repeats: int, batch: int, model: nn.Module) -> Tensor:
        p = torch.cat([torch.stack([model(part) for _ in range(repeats)]) for part in x.split(batch)], 1).softmax(-1)
        return torch.special.entr(p.mean(0)).sum(-1) - torch.special.entr(p).sum(-1).mean(0)

    peers = {
        n: Loop(partial(bald, model=m), DRAWS, batches(count)) for n, m in (("baal cache", cached(net)), ("loop", net))
    }
    return Job(lambda: detector.score(x), peers, lambda a, b: f"mean score {a.mean():.4f}, {b.mean():.4f}")


def jobs() -> Jobs:
    kinds: dict[str, Callable[[int], Job]] = {
        "dropout": partial(dropout, peer="baal cache"),
        "BBB": bbb,
        "PBP": partial(sampled, name="pbp"),
        "VMG": partial(sampled, name="vmg"),
        "ensemble of 5": ensemble,
        "Pyro guide": from_pyro,
    }
    yield from ((f"Predict, {name}, {n:,}", partial(make, n)) for name, make in kinds.items() for n in SIZES)
    yield from ((f"Predict, dropout against a loop, {n:,}", partial(dropout, n, "loop")) for n in (1, 1000))
    yield "Predict, dropout, 1,000, peer made channels-last", partial(dropout, 1000, "baal cache", torch.channels_last)
    yield from ((f"Predict, wrapped torchbnn, {n:,}", partial(bbb, n, wrapped=True)) for n in (1, 1000))
    yield "Predict, dropout, 1,000, 1,000 draws", lambda: _job(twins.ours("dropout"), twins.digits(1000)[0], {}, 1000)
    yield "Predict, BBB, 1,000, 1,000 draws", lambda: _job(twins.ours("bbb"), twins.digits(1000)[0], {}, 1000)
    yield from ((f"Detect, dropout, {n:,}", partial(detection, n)) for n in (32, 1000))
