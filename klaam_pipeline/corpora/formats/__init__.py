"""Readers for general file formats, named as `--format` names them."""
