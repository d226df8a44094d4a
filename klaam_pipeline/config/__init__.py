"""Typed settings, and how they are loaded: defaults, then one recipe file, then flags or keywords."""
