"""Giving an encoder a head that labels a whole clip."""
