"""Text and HTTP: everything between a user's words and the engine's tokens."""
