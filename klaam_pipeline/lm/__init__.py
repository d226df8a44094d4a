"""Word n-gram language models: from text to an ARPA file."""
