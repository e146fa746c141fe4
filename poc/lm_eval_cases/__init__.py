"""Faults of lm-evaluation-harness's caches."""
