"""Drafters. Each is one file with the two hooks of `base.Drafter`, which the round calls."""
