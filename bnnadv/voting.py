"""The majority vote, stopped as soon as it is decided."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnadv import checks, schedule
from bnnadv.draws import Draws, Stream, resolve_seed
from bnnadv.posterior import Posterior
from bnnadv.prediction import Prediction, require_posterior
from bnnadv.uncertainty import votes


@cache
def stopping_leads(draws: int, risk: float) -> list[int]:
    """For each number of draws seen, the votes that the leader needs to be declared early.

    The draws are exchangeable, so given the full vote they arrive like balls drawn from an urn. The classes that
    lose the full vote can be put into two groups, each with at most half of the votes, and a wrong declaration
    needs one group's count to cross a bound. So these are the lowest bounds, of one family, that the count of
    half an urn crosses at any look with probability at most ``risk / 2``.
    """
    from scipy.stats import hypergeom

    seen, half = np.arange(draws + 1), draws // 2

    def bounds(level: float) -> np.ndarray:
        tails = hypergeom.sf(seen[None] - 1, draws, half, seen[:, None])
        return np.maximum((tails > level).sum(1), seen // 2 + 1)

    def crossing(needed: np.ndarray) -> float:
        alive = np.eye(1, draws + 2)[0]
        for step in range(draws):
            hit = alive * np.clip((half - np.arange(draws + 2)) / (draws - step), 0, 1)
            alive += np.roll(hit, 1) - hit
            alive[needed[step + 1] :] = 0
        return 1 - alive.sum()

    levels = (risk / 2 * 0.8**power for power in range(60))
    return next((b for b in map(bounds, levels) if crossing(b) <= risk / 2), seen + 1).tolist()


def vote(model: Posterior, x: Any, draws: int = 50, risk: float = 0.0, seed: int | None = None) -> Tensor:
    """The labels of ``predict(...).labels("vote")``, from as few draws as each input needs.

    With ``risk=0`` an input stops only when its result can no longer change. Otherwise its label differs from
    the same seed's full vote with probability at most ``risk``, over all the looks.
    """
    x = require_posterior(model).admit(x)
    if checks.amount("risk", risk) >= 1:
        raise ValueError(f"risk is a probability below 1, such as 0.05; got {risk}")
    draws, stream = model.profile(x).needed(checks.count("draws", draws)), Stream(resolve_seed(seed))
    needed = stopping_leads(draws, float(risk)) if risk else [draws + 1] * (draws + 1)
    plan = schedule.plan(model.profile(x), len(x), range(draws), x.device, gradient=False, pooled=True)
    with torch.no_grad():
        return torch.cat([_decide(model, x[rows], plan, needed, stream) for rows in plan.chunks])


def _decide(model: Posterior, x: Tensor, plan: schedule.Schedule, needed: list[int], stream: Stream) -> Tensor:
    features, draws = model.stem(x), len(needed) - 1
    open_ = torch.arange(len(x), device=x.device)
    tally = x.new_zeros(len(x), model.profile(x).classes, dtype=torch.float64)
    for numbers in plan.blocks:
        block = Draws(stream, numbers)
        tiles = (tuple(f[open_[rows]] for f in features) for rows in schedule.spans(len(open_), plan.tile))
        logits = torch.cat([model.head(tile, block) for tile in tiles], 1)
        # Whole numbers count the votes; the fraction, below a half, breaks ties by the mean probability.
        tally[open_] += votes(logits) + Prediction(logits).probs.double() * (len(numbers) / draws / 2)
        first, second = tally[open_].topk(2).values.floor().unbind(1)
        open_ = open_[(first - second <= draws - numbers.stop) & (first < needed[numbers.stop])]
        if not len(open_):
            break
    return tally.argmax(1)
