"""Loading speech encoders, preparing them for fine-tuning, and running their forward pass."""
