"""Loading and augmenting training batches."""
