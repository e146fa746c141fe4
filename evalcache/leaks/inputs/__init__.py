"""Finds and reads the files of both sides, and tells what an eval item is."""
