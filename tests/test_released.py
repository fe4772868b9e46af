"""Files that each release saved open whole, and mean what they meant."""

import shutil
from pathlib import Path

import pytest
import torch

import bnnadv

pytestmark = pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("released/*")), ids=lambda p: p.name)


@pytest.mark.parametrize("name", ["bbb", "dropout", "pbp", "vmg", "robust"])
def test_a_detector_meets_the_draws_that_calibrated_it(release, zoo, digits, name):
    detector = bnnadv.Detector.load(release / f"{name}-detector.safetensors", zoo(name))
    torch.testing.assert_close(detector.score(digits[0][:20]).sort().values, detector.calibration, rtol=1e-3, atol=1e-7)


def test_a_finished_checkpoint_gives_the_saved_model(release, tmp_path):
    x, y = torch.arange(240.0).view(40, 6) / 256, torch.arange(40) // 20
    checkpoint = shutil.copy(release / "checkpoint.safetensors", tmp_path)
    resumed = bnnadv.train("bbb", x, y, hidden=(4,), epochs=2, seed=0, progress=False, checkpoint=checkpoint)
    assert resumed.fingerprint() == bnnadv.load(release / "model.safetensors").fingerprint()
