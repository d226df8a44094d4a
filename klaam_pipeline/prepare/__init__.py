"""Cutting a corpus's segments into a dataset of clips."""
