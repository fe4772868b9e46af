"""Turns foreign models into posteriors."""
