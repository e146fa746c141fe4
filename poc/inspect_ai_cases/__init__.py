"""Faults of Inspect's cache."""
