"""Every figure of a report, as a function of a study's results.

Each returns a matplotlib Figure. Those with one panel draw into ``ax`` if it is given.
"""

from bnnadv.plots.calibration import calibration_grid, reliability, risk_coverage
from bnnadv.plots.footprints import curve, distance, footprint, footprint_grid, strength
from bnnadv.plots.outcomes import accuracy_bars, audit_bars, transfer, worst_case
from bnnadv.plots.rocs import roc, roc_grid
from bnnadv.plots.search import tuning

__all__ = [
    "accuracy_bars", "audit_bars", "calibration_grid", "curve", "distance", "footprint", "footprint_grid",
    "reliability", "risk_coverage", "roc", "roc_grid", "strength", "transfer", "tuning", "worst_case",
]  # fmt: skip
