"""The drafters' own bookkeeping. A draft is written into the slot's text, just past the pending token."""

import torch

from recipec.ops.registry import In, InOut, Out, op
from recipec.schema.records import Completion, Request, Span


@op
def find_match(spans: In, request: In, text: In, match: Out, completions: Out, *, shortest: int, longest: int) -> None:
    """Finds where the committed text's ending occurred before: the longest occurrence, then the most recent.

    `match` gets the distance back to it, or 0 if there is none.
    """
    for lane, span in enumerate(spans.tolist()):
        slot = span[Span.SLOT]
        if not span[Span.SAMPLES]:
            continue
        pending = int(request[slot, Request.CONSUMED])
        tokens = text[slot, : pending + 1]
        ends, length = torch.arange(pending), 0
        while length < longest:
            longer = ends[ends >= length]
            longer = longer[tokens[longer - length] == tokens[pending - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        found = length >= shortest
        match[slot, 0] = pending - ends[-1] if found else 0
        completions[lane, Completion.NEXT_MATCH] = length if found else 0


@op
def copy_drafts(match: In, spans: InOut, text: InOut) -> None:
    """Drafts what followed the match, repeating it if it runs into the present. With no match, the span shrinks."""
    for lane, span in enumerate(spans.tolist()):
        slot, start, inputs = span[Span.SLOT], span[Span.START], span[Span.INPUTS]
        if slot < 0:
            continue
        if distance := int(match[slot, 0]):
            text[slot, start + 1 : start + inputs] = text[
                slot, start + 1 - distance + torch.arange(inputs - 1) % distance
            ]
        else:
            spans[lane, Span.INPUTS] = 1


@op
def settle_drafter(spans: In, request: InOut, completions: Out) -> None:
    """Records how much of the committed text a draft model has consumed. It never consumes its own last draft."""
    for lane, span in enumerate(spans.tolist()):
        slot, start, inputs = span[Span.SLOT], span[Span.START], span[Span.INPUTS]
        if slot < 0:
            continue
        state = request[slot].tolist()
        seen = start + (inputs if start < state[Request.PROMPT] else max(inputs - 1, 1))
        request[slot, Request.DRAFTED] = completions[lane, Completion.DRAFTED] = min(seen, state[Request.CONSUMED])
