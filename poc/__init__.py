"""Shows the faults of evaluation harnesses' caches, on whichever versions are importable."""
