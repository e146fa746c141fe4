"""Loaded at the start of every Python process under `evalcache run`."""
