"""The gate against train/eval leakage."""
