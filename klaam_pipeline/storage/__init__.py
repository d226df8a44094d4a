"""The owner of the disk: atomic writes, versioned records, fingerprints, output files and the cache."""
