"""What is done with a recorded run: packing it, and comparing it with another."""
