"""What the engine asks of a grammar. The server supplies the implementation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # the server imports this before it starts the engine's process, and numpy takes a while
    import numpy as np
    from numpy.typing import NDArray


class Constraint(Protocol):
    """Either method may raise a RequestError, which ends this request and no other."""

    def fill_masks(self, drafts: Sequence[int], masks: "Sequence[NDArray[np.int32]]") -> None:
        """Writes into masks[j] the tokens that may follow the output so far and drafts[:j], for j up to len(drafts).

        Token t is bit t % 32 of word t // 32. A mask that follows a forbidden draft or a stop token is never used,
        but must still allow some token. The constraint's own state does not change.
        """

    def advance(self, tokens: Sequence[int]) -> None:
        """These tokens were emitted. It is not called for those that finish the request."""
