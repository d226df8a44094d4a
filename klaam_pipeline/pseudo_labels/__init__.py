"""Turning untranscribed recordings into a model-labelled corpus."""
