"""Faults of lighteval's sample cache. Each case says what a user does, and checks what they get."""
