"""Probabilistic Backpropagation (Hernandez-Lobato and Adams 2015): moments propagated to Gaussian logits."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bnnadv.draws import Draws
from bnnadv.models.network import Architecture, Network
from bnnadv.posterior import Centre, Features, Posterior
from bnnadv.products import linear
from bnnadv.schedule import Profile

FIRST_SPREAD = 0.2  # of the first layer's initial means; larger ones leave random directions that FGSM exploits


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def relu_moments(z: Moments) -> Moments:
    """The moments of ``relu(z)`` for Gaussian ``z``, in a form that stays finite far into both tails."""
    variance = z.variance.clamp_min(1e-12)
    std = variance.sqrt()
    ratio = z.mean / std
    # Beyond 12 deviations the tail is below 1e-32; going further only makes slow denormal numbers.
    near = ratio.clamp(-12, 12)
    above, below = torch.erfc(near / -math.sqrt(2)) / 2, torch.erfc(near / math.sqrt(2)) / 2
    density = torch.exp(near.square() / -2) / math.sqrt(2 * math.pi)
    spread = above + near.square() * above * below + near * density * (below - above) - density.square()
    return Moments((std * (ratio * above + density)).clamp_min(0), (variance * spread).clamp_min(0))


class Layer(nn.Module):
    """Independent Gaussian weights, ``(outputs, inputs + 1)``; the last column is the bias."""

    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int, outputs: int, spread: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.randn(outputs, inputs + 1) * spread)
        self.register_buffer("std", torch.full((outputs, inputs + 1), math.sqrt(1.2)))


def linear_moments(h: Tensor, u: Tensor | None, weights: Moments) -> Moments:
    """The moments of ``W [h, 1] / sqrt(n)``, for inputs with means ``h`` and variances ``u``."""
    size = weights.mean.shape[1]
    h = F.pad(h, (0, 1), value=1.0)
    if u is None:
        variance = linear(h.square(), weights.variance)
    else:
        u = F.pad(u, (0, 1))
        variance = linear(h.square() + u, weights.variance) + linear(u, weights.mean.square())
    return Moments(linear(h, weights.mean) / math.sqrt(size), variance / size)


def propagate(h: Tensor, weights: list[Moments]) -> list[tuple[Tensor, Tensor | None, Moments]]:
    """For each layer, its input's means and variances, and the moments of its output before the ReLU."""
    trace: list[tuple[Tensor, Tensor | None, Moments]] = [(h, None, linear_moments(h, None, weights[0]))]
    for layer in weights[1:]:
        h, u = relu_moments(trace[-1][2])
        trace.append((h, u, linear_moments(h, u, layer)))
    return trace


class PBP(Network):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.layers = nn.ModuleList(
            Layer(*size, 1.0 if depth else FIRST_SPREAD) for depth, size in enumerate(architecture.dense_sizes())
        )

    def weights(self) -> list[Moments]:
        return [Moments(layer.mean, layer.std.square()) for layer in self.layers if isinstance(layer, Layer)]

    def sampled(self) -> Posterior:
        return _GaussianLogits(copy.deepcopy(self))


class _GaussianLogits(Posterior):
    """The stem is the whole moment pass; a draw is a sample of the Gaussian over the logits."""

    def __init__(self, network: PBP) -> None:
        super().__init__(network.architecture.bounds)
        self.network = network
        self.to(network.mean)

    def survey(self, x: Tensor) -> Profile:
        architecture = self.network.architecture
        self._weights = self.network.weights()
        classes = architecture.classes
        return Profile(classes, stem=2 * x[0].numel() + 12 * sum(architecture.hidden), head=classes, noise=classes)

    def stem(self, x: Tensor) -> Features:
        last, _, logits = propagate(self.network.normalise(x).flatten(1), self._weights)[-1]
        return logits.mean, logits.variance.clamp_min(1e-12).sqrt(), last

    def head(self, features: Features, draws: Draws) -> Tensor:
        mean, std, _ = features
        return torch.addcmul(mean, std, draws.normal("logits", (mean.shape[1],), mean)[:, None])

    def centre(self, features: Features) -> Centre:
        return Centre(features[0], features[2])
