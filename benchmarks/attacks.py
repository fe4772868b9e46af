"""FGSM, PGD and C&W. Every attack's examples are judged by the same fresh draws."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import bnnadv
from benchmarks import twins
from benchmarks.prediction import DRAWS, batches
from benchmarks.timing import Job, Jobs, Loop

NAMES = {"dropout": "dropout", "bbb": "BBB", "pbp": "PBP", "vmg": "VMG"}
EPS = {"dropout": 0.1}  # by default 0.06; where about half the digits survive, so that attacks can be told apart


def _right(name: str, found: Tensor, y: Tensor) -> Tensor:
    return bnnadv.predict(twins.ours(name), found, seed=12345).labels() == y


def _left(name: str, y: Tensor, ours: Tensor, theirs: Tensor) -> str:
    return "accuracy left " + ", ".join(f"{_right(name, found, y).float().mean():.1%}" for found in (ours, theirs))


def _eotpgd(name: str, x: Tensor, y: Tensor, net: Any, batch: int, **options: float) -> Tensor:
    import torchattacks

    attack = torchattacks.EOTPGD(net, EPS.get(name, 0.06), **options)
    return torch.cat([attack(*part) for part in zip(x.split(batch), y.split(batch), strict=True)])


def fgsm(name: str, count: int, draws: int = DRAWS) -> Job:
    (x, y), eps = twins.digits(count), EPS.get(name, 0.06)
    step = partial(_eotpgd, name, x, y, net=twins.plain(name), alpha=eps, steps=1, random_start=False)
    peer = Loop(lambda repeats, batch: step(eot_iter=repeats, batch=batch), draws, batches(count))
    return Job(lambda: bnnadv.fgsm(twins.ours(name), x, y, eps, draws), {"torchattacks": peer}, partial(_left, name, y))


def pgd(name: str, count: int, library: str, whole: bool) -> Job:
    """100 steps of 20 draws. Unless ``whole``, the peer is timed on fewer steps, and strength is not compared."""
    (x, y), eps, net = twins.digits(count), EPS.get(name, 0.06), twins.plain(name)

    def eotpgd(steps: int = 100, batch: int = count) -> Tensor:
        return _eotpgd(name, x, y, net=net, alpha=eps / 10, steps=steps, eot_iter=20, batch=batch)

    def autoattack() -> Tensor:
        from pyautoattack import AutoAttack

        return AutoAttack(net, eps=eps, version="rand", seed=0).run_standard_evaluation(x, y, batch_size=count)[0]

    ours = partial(bnnadv.pgd, twins.ours(name), x, y, eps)
    if not whole:
        return Job(ours, {library: Loop(eotpgd, 100, (count,))})
    return Job(ours, {library: eotpgd if library == "torchattacks" else autoattack}, partial(_left, name, y))


def cw(count: int) -> Job:
    import foolbox

    x, y = twins.digits(count)
    model = foolbox.PyTorchModel(twins.network("cnn").layers.eval(), (0, 1), device="cpu")
    attack = foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=6, steps=300, stepsize=0.2, initial_const=1)

    def distances(*examples: Tensor) -> str:
        lengths = [torch.where(_right("cnn", e, y), torch.inf, (e - x).flatten(1).norm(dim=1)) for e in examples]
        return "median L2 " + ", ".join(f"{length.median():.3f}" for length in lengths)

    peers = {"foolbox": lambda: attack(model, x, y, epsilons=None)[0]}
    return Job(lambda: bnnadv.cw(twins.ours("cnn"), x, y), peers, distances)


def jobs() -> Jobs:
    for name, title in NAMES.items():
        yield from ((f"FGSM, {title}, {n:,}", partial(fgsm, name, n)) for n in (1, 32, 1000))
    yield "FGSM, dropout, 10,000", partial(fgsm, "dropout", 10_000)
    yield "FGSM, dropout, 1,000, 1,000 draws", partial(fgsm, "dropout", 1000, 1000)
    for name in ("dropout", "bbb"):
        for library in ("torchattacks", "AutoAttack rand"):
            yield f"PGD, {NAMES[name]}, 100, against {library}", partial(pgd, name, 100, library, True)
    for name, count in (("dropout", 1), ("dropout", 1000), ("pbp", 100), ("vmg", 100)):
        yield f"PGD, {NAMES[name]}, {count:,}", partial(pgd, name, count, "torchattacks", False)
    yield from ((f"C&W, CNN, {n}", partial(cw, n)) for n in (1, 100))
