"""Looks for rewordings, with an embedding model."""
