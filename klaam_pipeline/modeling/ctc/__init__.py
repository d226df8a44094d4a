"""The CTC head: its vocabulary, initialisation and loss."""
