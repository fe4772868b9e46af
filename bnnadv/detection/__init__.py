"""Scores, thresholds, and the statistics of detection and calibration."""
