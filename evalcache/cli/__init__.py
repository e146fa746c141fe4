"""Arguments and rendering. The logic is in the layers below."""
