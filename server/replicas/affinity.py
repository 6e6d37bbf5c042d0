"""Names the conversation to which a request belongs, by what its later turns will repeat."""

import hashlib
import json
from typing import Any

_OPENING_CHARACTERS = 256  # about one page: a shorter prompt has nothing in the cache to come back to
_OPENING_TOKENS = 64


def conversation_of(body: bytes) -> str | None:
    """None if the body has no prompt. A replica judges whether it is valid."""
    try:
        opening = _opening(json.loads(body))
        return hashlib.sha256(json.dumps(opening, sort_keys=True).encode()).hexdigest() if opening else None
    except (ValueError, RecursionError):
        return None


def _opening(fields: Any) -> Any:
    match fields:
        case {"prompt_cache_key": str(key)} if key:
            return key
        case {"messages": list(messages)}:
            # With the first user's turn, or all who share a system prompt would share one replica.
            roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
            return messages[: roles.index("user") + 1] if "user" in roles else messages[:1]
        case {"prompt": str(text)} | {"prompt": [str(text), *_]}:
            return text[:_OPENING_CHARACTERS]
        case {"prompt": [list(tokens), *_]} | {"prompt": list(tokens)}:
            return tokens[:_OPENING_TOKENS]
    return None
