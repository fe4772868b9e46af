"""Studies: models and data in, tables out."""

from bnnadv.studies.audit_study import audit
from bnnadv.studies.detection_study import detection
from bnnadv.studies.footprints_study import footprints
from bnnadv.studies.hybcnn_study import hybcnn
from bnnadv.studies.results import Results
from bnnadv.studies.tuning_study import tune

__all__ = ["Results", "audit", "detection", "footprints", "hybcnn", "tune"]
