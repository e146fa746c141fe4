"""What is done with recorded runs: packs, comparison, usage and the page."""
