"""Looks for the eval items in the training data."""
