"""Dense products. On a CPU with AVX-512, large float32 ones go to oneDNN.

torch's default library leaves AVX-512 unused on AMD processors, where oneDNN is then twice as fast. The
precision is the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE = 1 << 21  # multiplications, below which oneDNN's set-up costs more than it saves
FEWEST_ROWS = 4


def _product(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(h, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(h if weight.requires_grad else None, weight)
        return _product(h, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (h, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, slope.flatten(0, -2)
        return (
            linear(slope, weight.T) if wanted[0] else None,
            linear(rows.T, h.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def linear(h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``."""
    large = h.numel() * len(weight) >= LARGE and h.numel() >= FEWEST_ROWS * h.shape[-1]
    plain = h.is_cpu and h.dtype == weight.dtype == torch.float32 and not torch._C._are_functorch_transforms_active()
    if not (WIDE_VECTORS and large and plain) or torch.is_autocast_enabled("cpu"):
        return F.linear(h, weight, bias)
    if not weight.T.is_contiguous():  # oneDNN is only quick on rows or columns that lie side by side
        weight = weight.contiguous()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (h, weight, bias)):
        return _Product.apply(h, weight, bias)
    return _product(h, weight, bias)


def by_draw(h: Tensor, weights: Tensor) -> Tensor:
    """Rows ``h (1 or draws, inputs, in)`` under each of ``weights (draws, out, in)``, as ``(draws, inputs, out)``."""
    if len(h) == 1:
        return linear(h[0], weights.flatten(0, 1)).unflatten(1, weights.shape[:2]).transpose(0, 1)
    if WIDE_VECTORS and h.is_cpu and h[0].numel() * weights.shape[1] >= 2 * LARGE:
        return torch.stack([linear(rows, weight) for rows, weight in zip(h, weights, strict=True)])
    return torch.bmm(h, weights.mT)


class Linear(nn.Linear):
    """``nn.Linear`` through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
