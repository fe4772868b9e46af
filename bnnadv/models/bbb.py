"""Bayes by Backprop (Blundell et al. 2015): independent Gaussian weights under a scale-mixture prior."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bnnadv.adapters.layers import GaussianWeights
from bnnadv.adapters.modules import wrap
from bnnadv.models.network import Architecture, Network
from bnnadv.posterior import Posterior
from bnnadv.products import linear

PRIOR = ((0.5, math.exp(-1)), (0.5, math.exp(-6)))  # each component's weight and deviation


def _softplus(rho: Tensor) -> Tensor:
    """``F.softplus``, which on a CPU is five times slower. The last term makes good the rounding of ``1 + e``."""
    small = rho.exp()
    whole = small + 1
    return whole.log().addcdiv_(small.sub_(whole - 1), whole)


class _Draw(torch.autograd.Function):
    """Weights ``w = mean + softplus(rho) noise``, and ``sum(-H[q] - log prior(w))``: an unbiased estimate of
    KL(q || prior). Passes over the weights are half of BBB's training, and closed-form gradients need the fewest."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, rho: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        (wide, wide_rate), (narrow, narrow_rate) = ((math.log(share / s), 0.5 / s**2) for share, s in PRIOR)
        std = _softplus(rho)
        weights = torch.addcmul(mean, std, noise)
        squares = weights.square()
        divergence = wide_rate * squares.sum() - weights.numel() * (wide + 0.5)
        # The prior is the wide component over that component's share of it.
        share = squares.mul_(narrow_rate - wide_rate).add_(wide - narrow).clamp_max_(20).sigmoid_()
        divergence += (share / std).log_().sum()
        pull = share.sub_(1).mul_(2 * (wide_rate - narrow_rate)).add_(2 * wide_rate).mul_(weights)
        ctx.save_for_backward(rho, noise, std, pull)
        return weights, divergence

    @staticmethod
    def backward(ctx: Any, of_weights: Tensor, of_divergence: Tensor) -> tuple[Tensor, Tensor, None]:
        rho, noise, std, pull = ctx.saved_tensors
        of_mean = torch.addcmul(of_weights, pull, of_divergence)
        return of_mean, (of_mean * noise).addcdiv_(-of_divergence, std).mul_(rho.sigmoid()), None


class _Gaussian(nn.Module):
    """A tensor of independent Gaussians, with deviation ``softplus(rho)``."""

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.mean, self.rho = nn.Parameter(mean), nn.Parameter(torch.zeros_like(mean))
        self.divergence = mean.new_zeros(())  # as of the latest draw

    def forward(self) -> Tensor:
        weights, self.divergence = _Draw.apply(self.mean, self.rho, torch.randn_like(self.mean))
        return weights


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
        return torch.stack([part.divergence for part in self.modules() if isinstance(part, _Gaussian)]).sum()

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
