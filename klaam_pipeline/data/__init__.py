"""What a run trains on, and in which order. No audio is read once the corpora are prepared."""
