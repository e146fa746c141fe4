"""Calls of a model's API, from any Python client or through the proxy."""
