"""Immutable, checksummed parquet segments, and the rules for writing and reading them."""
