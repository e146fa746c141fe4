"""lighteval 0.12.2 and 0.13.0."""
