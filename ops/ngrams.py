"""Hashed n-gram embeddings."""
