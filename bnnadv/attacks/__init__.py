"""Attacks on any posterior."""
