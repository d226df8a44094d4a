"""Scoring hypotheses against references: error rates, confidence intervals and comparisons."""
