"""The adapter for Inspect."""
