"""Streamed corpora, as a recipe selects from them and a schedule draws on them."""
