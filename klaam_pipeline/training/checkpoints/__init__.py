"""Save checkpoints, resume from them, and choose or average the final weights."""
