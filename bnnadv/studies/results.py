"""What a study returns."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import pandas as pd
from torch import Tensor

COLUMNS = ["model", "set", "strength", "score", "positives", "negatives", "versus", "metric", "value", "low", "high", "n"]
Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Results:
    """``table`` is tidy, one measurement a row. ``arrays`` keeps each input's values, by model, set and strength."""

    study: str
    table: pd.DataFrame = field(repr=False)
    settings: dict[str, Any]
    key: str = field(repr=False)  # of the weights, data and settings
    arrays: dict[tuple[str, str, float], dict[str, Tensor]] = field(default_factory=dict, repr=False)

    def select(self, **wanted: Any) -> pd.DataFrame:
        """The rows whose columns have these values, or one of a list of them."""
        table = self.table
        for column, value in wanted.items():
            table = table[table[column].isin(value if isinstance(value, list) else [value])]
        return table

    @property
    def models(self) -> list[str]:
        """The models' names, without the single checkpoints of a pooled model."""
        return list(self.settings["models"])


def tidy(rows: Iterable[Row], extra: Iterable[str] = ()) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=[*COLUMNS, *extra])
    text = ["score", "positives", "negatives", "versus"]
    table[text] = table[text].astype(object).fillna("").astype(str)
    return table.astype({"value": float, "low": float, "high": float, "strength": float, "n": "Int64"})


def versions() -> dict[str, str]:
    packages = ("bnnadv", "torch", "numpy", "scipy", "scikit-learn", "timm")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}
