"""The same function as the stock wav2vec2 encoder, on the same weights, with less work."""
