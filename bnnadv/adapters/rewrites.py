"""Rewrites of an annotated graph that keep each draw's law and make it faster."""

from collections import Counter
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from bnnadv import products
from bnnadv.adapters.layers import DenseMoments, Dropout, DropoutLinear, FromMoments, GaussianWeights, RandomLayer
from bnnadv.adapters.tracing import called_module

NARROW = 32  # dropout masks are folded into a linear layer of up to this many outputs
# For each kind of dropout, the rank of the tensors whose channels it drops; None if it drops single units.
DROPOUTS: dict[Any, int | None] = {
    nn.Dropout: None, F.dropout: None, nn.Dropout1d: 3, F.dropout1d: 3,
    nn.Dropout2d: 4, F.dropout2d: 4, nn.Dropout3d: 5, F.dropout3d: 5,
}  # fmt: skip


def _become(traced: fx.GraphModule, node: fx.Node, module: nn.Module, source: Any) -> None:
    """Turn ``node`` into a call of ``module`` on ``source``."""
    name = f"{node.name}_{type(module).__name__}"
    traced.add_submodule(name, module)
    if isinstance(module, RandomLayer):
        module.site = node.name
    node.op, node.target, node.args, node.kwargs = "call_module", name, (source,), {}


def _uses(traced: fx.GraphModule) -> Counter[nn.Module | None]:
    return Counter(called_module(traced, node) for node in traced.graph.nodes)


def number_dropout(traced: fx.GraphModule) -> None:
    """Give dropout, as a module or a function, masks from numbered draws."""
    for node in traced.graph.nodes:
        module = called_module(traced, node)
        kind = node.target if module is None else type(module)
        if kind in DROPOUTS and node.meta["hidden"] and node.meta["batched"] and node.args:
            p, rank = getattr(module, "p", node.kwargs.get("p")), DROPOUTS[kind]
            if isinstance(p, float | int) and rank in (None, len(node.meta["shape"])):
                _become(traced, node, Dropout(p, channels=rank is not None), node.args[0])
                node.meta["hidden"] = False
    traced.recompile()


def random_nodes(traced: fx.GraphModule) -> set[fx.Node]:
    """The nodes whose value depends on the draw."""
    found: set[fx.Node] = set()
    for node in traced.graph.nodes:
        module = called_module(traced, node)
        layer = module is not None and any(isinstance(part, RandomLayer) for part in module.modules())
        if layer or node.meta["hidden"] or found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def fold_dropout(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.nodes):
        linear = called_module(traced, node)
        if type(linear) is not nn.Linear or linear.out_features > NARROW or len(node.meta["shape"]) != 2:
            continue
        source = node.all_input_nodes[0]
        dropout = called_module(traced, source)
        if isinstance(dropout, Dropout) and len(source.users) == 1 and not linear._forward_hooks:
            _become(traced, node, DropoutLinear(dropout, linear), source.args[0])
            traced.graph.erase_node(source)


def share_moments(traced: fx.GraphModule) -> None:
    """Move the products of a dense Gaussian layer that meets a deterministic input, once, into the stem."""
    uses, random = _uses(traced), random_nodes(traced)
    for node in list(traced.graph.nodes):
        dense = called_module(traced, node)
        if not (isinstance(dense, GaussianWeights) and type(dense.layer) is nn.Linear and uses[dense] == 1):
            continue
        source = node.all_input_nodes[0]
        if source not in random and node.meta["batched"] and len(node.meta["shape"]) == 2:
            with traced.graph.inserting_before(node):
                moments = traced.graph.call_function(torch.clone, (source,))
            inputs, outputs = node.meta["shape"]
            moments.meta.update(node.meta, shape=(inputs, 2, outputs))
            _become(traced, moments, DenseMoments(dense), source)
            _become(traced, node, FromMoments(), moments)


def _batch_norm(traced: fx.GraphModule, node: fx.Node) -> list[Any] | None:
    """Mean, variance, weight, bias and epsilon, if ``node`` normalises with running statistics."""
    norm = called_module(traced, node)
    if type(norm) is nn.BatchNorm2d and norm.running_mean is not None:
        return [norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps]
    if node.target is F.batch_norm and node.kwargs.get("training") is False and len(node.args) == 3:
        parts = [*node.args[1:], *(node.kwargs[name] for name in ("weight", "bias", "eps"))]
        if all(part.op == "get_attr" for part in parts if isinstance(part, fx.Node)):
            fetch = fx.Interpreter(traced).fetch_attr
            return [fetch(str(part.target)) if isinstance(part, fx.Node) else part for part in parts]
    return None


def fold_batch_norm(traced: fx.GraphModule) -> None:
    """Fold batch norm into the convolution before it, Gaussian or not."""
    uses = _uses(traced)
    for node in list(traced.graph.nodes):
        if (statistics := _batch_norm(traced, node)) is None:
            continue
        source = node.all_input_nodes[0]
        layer = called_module(traced, source)
        conv = layer.layer if isinstance(layer, GaussianWeights) else layer
        readers = [user for user in source.users if user.meta["shape"] is not None]
        plain = type(conv).__name__ in ("Conv2d", "Conv2dSame")  # other subclasses may rescale their weights
        if not (isinstance(conv, nn.Conv2d) and plain and uses[layer] == 1 and readers == [node]):
            continue
        mean, variance, weight, bias, eps = statistics
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = ((0 if conv.bias is None else conv.bias) - mean) * scale + (0 if bias is None else bias)
        conv.weight = nn.Parameter(conv.weight * scale[:, None, None, None], requires_grad=False)
        conv.bias = nn.Parameter(shift, requires_grad=False)
        if isinstance(layer, GaussianWeights):
            layer.weight_std = layer.weight_std * scale[:, None, None, None]
            layer.bias_std = None if layer.bias_std is None else layer.bias_std * scale
        node.replace_all_uses_with(source)
        traced.graph.erase_node(node)


def channels_last(traced: fx.GraphModule) -> None:
    """Lay convolutions out channels-last, which CPUs run fastest, and let ``view`` accept that layout."""
    for module in traced.modules():
        if isinstance(module, nn.Conv2d) or (isinstance(module, GaussianWeights) and module.weight_std.ndim == 4):
            module.to(memory_format=torch.channels_last)
    for node in traced.graph.nodes:
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"


def fast_products(traced: fx.GraphModule) -> None:
    for module in traced.modules():
        if type(module) is nn.Linear:
            module.__class__ = products.Linear


def optimise(traced: fx.GraphModule) -> None:
    for rewrite in (fold_batch_norm, channels_last, fold_dropout, share_moments, fast_products):
        rewrite(traced)
    traced.recompile()
