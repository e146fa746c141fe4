"""What becomes of the matches: findings, split scores and clean data."""
