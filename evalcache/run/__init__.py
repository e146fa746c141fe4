"""One run: its options and state, its journal and its report."""
