"""Forced alignment of a known transcript."""
