"""Mixing corpora and batching clips by length. Nothing here reads audio, or needs more than numpy."""
