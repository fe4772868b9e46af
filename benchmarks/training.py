"""One epoch of the zoo's recipes on 4,000 digits, beside an ordinary torch loop."""

from functools import partial

import torch
import torchbnn
from torch.nn import functional as F

import bnnadv
from benchmarks import twins
from benchmarks.timing import Job, Jobs
from bnnadv.recipes import RECIPES


def epoch(name: str) -> Job:
    x, y = twins.digits(4000)
    recipe = RECIPES[f"mnist-{name}"]
    ours = partial(bnnadv.train, name, x, y, epochs=1, progress=False)
    if name in ("pbp", "vmg"):
        return Job(ours)
    net = (twins.bbb("torchbnn") if name == "bbb" else twins.network(name).layers).requires_grad_()
    divergence = torchbnn.BKLLoss("sum") if name == "bbb" else lambda net: 0

    def loop() -> None:
        optimiser = torch.optim.AdamW(net.parameters(), recipe.rate, fused=True)
        for rows in torch.randperm(len(x)).split(recipe.batch):
            optimiser.zero_grad()
            (F.cross_entropy(net(x[rows]), y[rows]) + divergence(net) / len(x)).backward()
            optimiser.step()

    return Job(ours, {"torchbnn (Gaussian prior)" if name == "bbb" else "torch loop": loop})


def jobs() -> Jobs:
    yield from ((f"Train, {name}, one epoch", partial(epoch, name)) for name in ("dropout", "bbb", "pbp", "vmg"))
