"""Caches and results written by stock lighteval: audit, repair and rescue."""
