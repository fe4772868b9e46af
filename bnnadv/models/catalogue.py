"""The trainable families by name."""

from collections.abc import Callable

from bnnadv import checks
from bnnadv.models.bbb import BBB
from bnnadv.models.dropout import LeNet
from bnnadv.models.network import Architecture, Network
from bnnadv.models.pbp import PBP
from bnnadv.models.vmg import VMG

FAMILIES: dict[str, Callable[[Architecture], Network]] = {"bbb": BBB, "lenet": LeNet, "pbp": PBP, "vmg": VMG}


def build(architecture: Architecture) -> Network:
    """An untrained network."""
    return FAMILIES[checks.choice("the family", architecture.family, FAMILIES)](architecture)
