"""Building word n-gram language models from text, as ARPA files."""
