"""Replays a bundle. Tokens in, tokens out."""
