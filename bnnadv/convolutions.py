"""Convolutions and pooling, in the forms that a CPU runs fastest. Each equals torch's own, but for rounding."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bnnadv import products

ACTIVATIONS = {"none": lambda h: h, "relu": F.relu_, "swish": F.silu}  # by oneDNN's names
PATCH = 4  # the side of the square of pixels that becomes one vector of channels in `_OneChannel`
LARGE_MAP = 1 << 16  # values, below which the extra calls cost more than they save


class Convolution(nn.Conv2d):
    """``activation(conv(h) + residual)`` with frozen weights. Without gradients it is one pass of oneDNN.

    A zero-padded ``nn.Conv2d`` becomes one by a change of class.
    """

    activation = "none"
    sampled = False  # the weights differ from call to call, so they are not worth packing
    overwrites = False  # nothing reads the residual afterwards

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.padding, self.stride, self.dilation, self.groups

    @cached_property
    def _packings(self) -> dict[torch.Size | bytes, Tensor]:
        """By the input's shape, and by their layout, so that shapes with one layout share one copy."""
        return {}

    def _packed(self, shape: torch.Size) -> Tensor:
        """The weights in oneDNN's layout for this input. Another shape's layout can be ten times slower."""
        if shape not in self._packings:
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self._geometry, shape)
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._packings[shape] = self._packings.setdefault(layout, packed)
        return self._packings[shape]

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if not torch.is_grad_enabled() and products.suits_onednn(input):
            return self._fused(input, residual)
        out = self._plain(input)
        return ACTIVATIONS[self.activation](out if residual is None else out.add_(residual))

    def _plain(self, h: Tensor) -> Tensor:
        grey = self.in_channels == 1 and self.stride == self.dilation == (1, 1) and self.padding == (0, 0)
        if grey and h.numel() * self.out_channels >= LARGE_MAP and products.suits_onednn(h):
            return _OneChannel.apply(h, self.weight, self.bias)
        return super().forward(h)

    def _fused(self, h: Tensor, residual: Tensor | None) -> Tensor:
        onednn, h = torch.ops.mkldnn, h.contiguous(memory_format=torch.channels_last)
        layer = self.weight if self.sampled else self._packed(h.shape), self.bias, *self._geometry
        if residual is None:
            return onednn._convolution_pointwise.default(h, *layer, self.activation, [], "")
        after: tuple[Any, ...] = "add", None, "relu" if self.activation == "relu" else None, [], ""
        residual = residual.contiguous(memory_format=torch.channels_last)
        if self.overwrites:
            return onednn._convolution_pointwise_.binary(residual, h, *layer, *after)
        return onednn._convolution_pointwise.binary(h, residual, *layer, *after)


class _OneChannel(torch.autograd.Function):
    """A convolution of grey images. Their gradient, with its one channel, would leave a CPU's vectors empty, so it
    is found as a strided convolution with a channel for each pixel of a patch: three times faster."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.size = weight, h.shape[2:]
        return F.conv2d(h, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (channels, _, *kernel), (height, width) = ctx.weight.shape, ctx.size
        wider = [side + PATCH - 1 for side in kernel]
        shifts = F.pad(ctx.weight[:, 0], (PATCH - 1,) * 4).unfold(1, wider[0], 1).unfold(2, wider[1], 1)
        weight = shifts.flip(3, 4).permute(1, 2, 0, 3, 4).reshape(PATCH**2, channels, *wider)
        if height % PATCH or width % PATCH:
            slope = F.pad(slope, (0, -width % PATCH, 0, -height % PATCH))
        patches = F.conv2d(slope, weight, stride=PATCH, padding=[side - 1 for side in kernel])
        return F.pixel_shuffle(patches, PATCH)[..., :height, :width], None, None


class Halving(nn.MaxPool2d):
    """A 2x2 max-pool that, without gradients, does not work out where each maximum is: four times faster."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or input.numel() < LARGE_MAP:
            return F.max_pool2d(input, 2)
        rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
