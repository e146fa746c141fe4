"""The one path that every harness takes: plan, compute the misses, commit, report."""
