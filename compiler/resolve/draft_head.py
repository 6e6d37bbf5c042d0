"""Refuses `drafter.head` where it would do nothing."""

from recipec.compiler.models.draft_head import LAYOUTS
from recipec.compiler.recipe.keys import Drafter
from recipec.compiler.recipe.origin import Origin
from recipec.compiler.resolve.opening import OpenedModel
from recipec.schema.buffers import SCALE_COLUMNS


def check_draft_head(asked: Drafter, target: OpenedModel, drafter: OpenedModel | None, origin: Origin) -> None:
    if not asked.head:
        return
    hidden, block = target.model.config.hidden, SCALE_COLUMNS[LAYOUTS[asked.head]]
    if asked.kind in ("none", "copy"):
        fault = f"kind {asked.kind} reads no head"
    elif drafter and _has_own_head(drafter):
        fault = f"this drafter ({asked.kind}) has a head of its own, and only the target's is copied"
    elif hidden % block:
        fault = f"that needs a multiple of {block} columns, and hidden_size is {hidden}"
    else:
        return
    raise origin.error(("drafter", "head"), f"is {asked.head}, but {fault}; remove it")


def _has_own_head(drafter: OpenedModel) -> bool:
    """By its config. A stand-alone drafter may also store one that only its values tell from the target's."""
    if (outline := drafter.spec.outline) and outline.is_drafter:
        return all(step.head for step in outline.passes)
    return not drafter.model.standalone or "head" in drafter.model.weights
