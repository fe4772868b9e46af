"""Uncertainty, adversarial attacks and their detection, for Bayesian neural networks.

Names are imported on first use, so that the command line answers without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bnnadv import data, plots, report, studies
    from bnnadv.adapters.ensembles import ensemble
    from bnnadv.adapters.modules import wrap
    from bnnadv.adapters.pyro_models import from_pyro
    from bnnadv.attacks.carlini import cw
    from bnnadv.attacks.evasion import evade
    from bnnadv.attacks.gradient import fgsm, pgd
    from bnnadv.attacks.search import square
    from bnnadv.auditing import Audit, audit
    from bnnadv.detection.detector import Detector
    from bnnadv.models.noisy_cnn import bwobl
    from bnnadv.posterior import Posterior
    from bnnadv.prediction import Prediction, predict
    from bnnadv.training.families import train
    from bnnadv.voting import vote
    from bnnadv.zoo import load, save

__all__ = [
    "Audit", "Detector", "Posterior", "Prediction", "audit", "bwobl", "cw", "data", "ensemble", "evade",
    "fgsm", "from_pyro", "load", "pgd", "plots", "predict", "report", "save", "square", "studies", "train",
    "vote", "wrap",
]  # fmt: skip

_HOMES = {
    "Audit": "auditing",
    "Detector": "detection.detector",
    "Posterior": "posterior",
    "Prediction": "prediction",
    "audit": "auditing",
    "bwobl": "models.noisy_cnn",
    "cw": "attacks.carlini",
    "ensemble": "adapters.ensembles",
    "evade": "attacks.evasion",
    "fgsm": "attacks.gradient",
    "from_pyro": "adapters.pyro_models",
    "load": "zoo",
    "pgd": "attacks.gradient",
    "predict": "prediction",
    "save": "zoo",
    "square": "attacks.search",
    "train": "training.families",
    "vote": "voting",
    "wrap": "adapters.modules",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"bnnadv.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"bnnadv.{name}")
    raise AttributeError(f"module 'bnnadv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
