"""Bayes by Backprop (Blundell et al. 2015): independent Gaussian weights under a scale-mixture prior."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bnnadv.adapters.layers import GaussianWeights
from bnnadv.adapters.modules import wrap
from bnnadv.models.network import Architecture, Network
from bnnadv.posterior import Posterior
from bnnadv.products import linear

PRIOR = ((0.5, math.exp(-1)), (0.5, math.exp(-6)))  # each component's weight and deviation


def sampled_divergence(weights: Tensor, std: Tensor) -> Tensor:
    """``sum(-H[q] - log prior(w))``: an unbiased estimate of KL(q || prior) from one draw ``w``."""
    squares = weights.square()
    (wide, wide_rate), (narrow, narrow_rate) = ((math.log(share / scale), 0.5 / scale**2) for share, scale in PRIOR)
    # The prior is the wide component over that component's share of it; this form needs the fewest passes.
    share = (squares * (narrow_rate - wide_rate)).add_(wide - narrow).clamp_max_(20).sigmoid_()
    return wide_rate * squares.sum() + (share / std).log().sum() - weights.numel() * (wide + 0.5)


class _Gaussian(nn.Module):
    """A tensor of independent Gaussians, with deviation ``softplus(rho)``."""

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.mean, self.rho = nn.Parameter(mean), nn.Parameter(torch.zeros_like(mean))
        self.latest: tuple[Tensor, Tensor] | None = None

    def forward(self) -> Tensor:
        std = F.softplus(self.rho)
        self.latest = torch.addcmul(self.mean, std, torch.randn_like(std)), std
        return self.latest[0]


class BBB(Network):
    """A ReLU network. One weight draw serves a whole batch and the estimate of the KL."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        sizes = architecture.dense_sizes()
        self.weights = nn.ModuleList(_Gaussian(torch.randn(out, size) / math.sqrt(size)) for size, out in sizes)
        self.biases = nn.ModuleList(_Gaussian(torch.zeros(out)) for _, out in sizes)

    def forward(self, x: Tensor) -> Tensor:
        h = self.normalise(x).flatten(1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            h = linear(h.relu() if depth else h, weight(), bias())
        return h

    def divergence(self) -> Tensor:
        drawn = [part.latest for part in self.modules() if isinstance(part, _Gaussian) and part.latest]
        return torch.stack([sampled_divergence(*latest) for latest in drawn]).sum()

    def sampled(self) -> Posterior:
        layers: list[nn.Module] = []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            assert isinstance(weight, _Gaussian)
            assert isinstance(bias, _Gaussian)
            dense = nn.Linear(weight.mean.shape[1], len(weight.mean), device="meta")
            dense.weight, dense.bias = weight.mean, bias.mean
            layers += [GaussianWeights(dense, F.softplus(weight.rho), F.softplus(bias.rho)), nn.ReLU(True)]
        network = nn.Sequential(nn.Flatten(), *layers[:-1])
        return wrap(network, mean=self.mean, std=self.std, bounds=self.architecture.bounds)
