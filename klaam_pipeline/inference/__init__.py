"""A trained model at work: transcribing, beam search, aligning and evaluating."""
