"""A compiler and runtime for speculative LLM decoding."""
