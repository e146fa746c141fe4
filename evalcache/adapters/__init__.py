"""One adapter for each harness: it turns that harness's requests into ours, and back."""
