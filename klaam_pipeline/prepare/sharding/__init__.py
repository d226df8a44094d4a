"""Cutting a corpus in parallel, resumable jobs, each of which writes one shard."""
