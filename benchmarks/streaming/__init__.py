"""Streaming from a stand-in for the Hub, on loopback."""
