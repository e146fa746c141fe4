"""What every process of a run may need: its settings, its checkpoints and the terminal."""
