"""What the benchmarks share. They read memory as Linux reports it."""
