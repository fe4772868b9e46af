"""Dense products. On a CPU with AVX-512, large float32 ones go to oneDNN.

torch's default library leaves AVX-512 unused on AMD processors, where oneDNN is then twice as fast. The
precision is the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_VECTORS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
WIDE_VECTORS = _VECTORS == "AVX512"
LARGE = 1 << 20  # multiplications, below which oneDNN's set-up costs more than it saves
FEWEST_ROWS = 4


def suits_onednn(h: Tensor) -> bool:
    """Whether ``h`` may go straight to oneDNN's operators, which know nothing of ``vmap`` or autocast."""
    plain = not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))
    return _VECTORS in ("AVX2", "AVX512") and h.is_cpu and h.dtype == torch.float32 and plain


def _product(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.ndim > 1:
        return torch.ops.mkldnn._linear_pointwise.binary(h, bias, weight, None, "add")
    return torch.ops.mkldnn._linear_pointwise.default(h, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(h if weight.requires_grad else None, weight)
        ctx.bias_shape = None if bias is None else bias.shape
        return _product(h, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (h, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(slope, weight.T) if wanted[0] else None,
            linear(slope.flatten(0, -2).T, h.flatten(0, -2).T) if wanted[1] else None,
            slope.sum_to_size(ctx.bias_shape) if wanted[2] else None,
        )


def linear(h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``. The bias is one row, or has the output's shape."""
    large = h.numel() * len(weight) >= LARGE and h.numel() >= FEWEST_ROWS * h.shape[-1]
    if not (WIDE_VECTORS and large and h.dtype == weight.dtype and suits_onednn(h)):
        return F.linear(h, weight, bias)
    if not weight.T.is_contiguous():  # oneDNN is only quick on rows or columns that lie side by side
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (h, weight, bias)):
        return _Product.apply(h, weight, bias)
    return _product(h, weight, bias)


def by_draw(h: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Rows ``h (1 or draws, inputs, in)`` under each of ``weights (draws, out, in)``, as ``(draws, inputs, out)``.

    ``bias`` is ``(1 or draws, 1 or inputs, out)``.
    """
    if len(weights) == 1:  # squeezed and not indexed, because the gradient of an index is a copy
        return linear(h.squeeze(0), weights.squeeze(0), None if bias is None else bias.squeeze((0, 1)))[None]
    if len(h) == 1:
        out = linear(h.squeeze(0), weights.flatten(0, 1)).unflatten(1, weights.shape[:2]).transpose(0, 1)
        return out if bias is None else out.contiguous().add_(bias)
    if WIDE_VECTORS and h.is_cpu and h[0].numel() * weights.shape[1] >= 4 * LARGE:
        out = torch.stack([linear(rows, weight) for rows, weight in zip(h, weights, strict=True)])
    else:
        out = torch.bmm(h, weights.mT)
    return out if bias is None else out.add_(bias)


class Linear(nn.Linear):
    """``nn.Linear`` through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
