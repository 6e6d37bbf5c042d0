"""Drafters. Each is one file with the three hooks of `Drafter`, which the round calls."""
