"""Scoring a classifier: accuracy, macro precision, recall and F1, and Cavg."""
