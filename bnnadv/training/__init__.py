"""Fits the trainable families."""
