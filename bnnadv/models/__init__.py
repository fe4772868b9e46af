"""The Bayesian families."""
