"""The fast path: what the transformers encoder computes, on the same weights, with less work."""
