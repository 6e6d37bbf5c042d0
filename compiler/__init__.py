"""Turns a recipe and its checkpoints into a bundle."""
