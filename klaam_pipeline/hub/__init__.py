"""Pushing prepared datasets and trained models to the Hugging Face Hub."""
