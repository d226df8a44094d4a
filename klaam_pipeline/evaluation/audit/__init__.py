"""Finding the clips of a corpus that a person should check."""
