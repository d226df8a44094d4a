"""Runs, evaluations and hypothesis files, side by side."""
