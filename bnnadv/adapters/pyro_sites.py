"""Reads Pyro's sites and parameter store, and samples a guide's latents."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnnadv.draws import seed_globally

Latents = dict[str, Tensor]


def is_latent(site: dict[str, Any]) -> bool:
    from pyro.poutine.util import site_is_subsample

    sampled = site["type"] == "sample" and not site["is_observed"] and not site_is_subsample(site)
    return sampled and not site["infer"].get("is_auxiliary")


def one_of(latents: Latents, index: int) -> Latents:
    return {name: values[index] for name, values in latents.items()}


def discrete(site: dict[str, Any]) -> Any:
    """A site's Categorical or Bernoulli distribution, if it has one."""
    distribution: Any = site.get("fn")
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    distribution = getattr(distribution, "_categorical", distribution)  # inside a OneHotCategorical
    known = isinstance(distribution, torch.distributions.Categorical | torch.distributions.Bernoulli)
    return distribution if known else None


def private_store(owners: list[Any]) -> dict[str, Any]:
    """A copy of the parameter store, less what modules hold themselves: the store may have another's by now."""
    import pyro

    state = pyro.get_param_store().get_state()
    owned = {
        name.removesuffix("_unconstrained")
        for owner in owners
        if isinstance(owner, pyro.nn.PyroModule)
        for name, _ in owner.named_parameters(prefix=owner._pyro_name)
    }
    kept = [name for name in state["params"] if name not in owned]
    return {
        "params": {name: copy.deepcopy(state["params"][name]) for name in kept},
        "constraints": {name: state["constraints"][name] for name in kept},
    }


def _sampler(guide: Any, arguments: tuple[Tensor, ...]) -> Callable[[], Latents]:
    """A function that draws the guide's latents from torch's global generator."""
    import pyro

    def run() -> dict[str, Any]:
        return pyro.poutine.trace(guide).get_trace(*arguments).nodes

    if type(guide) is not pyro.infer.autoguide.AutoNormal:
        return lambda: {name: site["value"] for name, site in run().items() if is_latent(site)}
    # Its Gaussians are the same in every draw, and making them costs five times as much as sampling them.
    sites, prior = run(), guide.prototype_trace.nodes
    parts = {
        name: (torch.distributions.biject_to(prior[name]["fn"].support), sites[f"{name}_unconstrained"]["fn"])
        for name, site in sites.items()
        if is_latent(site)
    }
    return lambda: {name: constrain(gaussian.rsample()) for name, (constrain, gaussian) in parts.items()}


def sample_guide(guide: Any, arguments: tuple[Tensor, ...], seeds: list[int], device: torch.device) -> Latents:
    """Each site's values, one for each seed. This reseeds the global generator."""
    sample, drawn = _sampler(guide, arguments), []
    for seed in seeds:
        seed_globally(seed, device)
        drawn.append(sample())
    return {name: torch.stack([latents[name] for latents in drawn]) for name in drawn[0]}
