"""Every measurement in the docs. Run one from the repository's root, as `python -m benchmarks.training`."""
