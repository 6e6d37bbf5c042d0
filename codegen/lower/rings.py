"""Recent rows."""
