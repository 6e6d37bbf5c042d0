"""What one rank holds of a model's weights, which is all that tracing needs to know of them."""

from dataclasses import dataclass, fields, replace

from recipec.compiler.hashing import digest_of, source_digests
from recipec.compiler.ir.spec import ModelSpec
from recipec.compiler.models.model import Model
from recipec.compiler.resolve.opening import OpenedModel
from recipec.compiler.weights.checkpoint import Checkpoint
from recipec.compiler.weights.formats.segments import Segment, Segments, choose_segments
from recipec.compiler.weights.formats.shares import rank_segments
from recipec.system.memos import Memo

_FORM = [field.name for field in fields(Segment) if field.name not in ("weight", "pieces")]


@dataclass(frozen=True)
class Held:
    model: Model
    segments: Segments  # of rank 0; every rank's have the same shapes


def held(spec: ModelSpec, model: Model, stored: Segments | None) -> Held:
    segments = stored or choose_segments(model.weights, None, spec.quantize, ranks=model.ranks)
    return Held(model, rank_segments(segments, model.ranks)[0])


def previewed(opened: OpenedModel) -> Held:
    """Reads only headers, so the segments may lack their pieces."""
    checkpoint = None if opened.spec.random_weights else opened.checkpoint
    return held(opened.spec, opened.model, _remembered_segments(checkpoint, opened) if checkpoint else None)


def _remembered_segments(checkpoint: Checkpoint, opened: OpenedModel) -> Segments:
    """Matching the third of a million tensors in a large release takes seconds, and seldom needs doing twice."""
    model = opened.model
    if model.standalone:  # it is small, and which weights it has depends on its checkpoint
        return opened.segments()
    spec = replace(opened.spec, origin="", host_tables=False, host_embedding=False, context=None)
    stamps = {role: own.files.stamp() for role, own in checkpoint.by_role(spec.role).items()}
    memo = Memo("layouts", digest_of([stamps, spec, source_digests()]))
    if known := memo.read():
        return {
            name: tuple(Segment(weight=model.weights[name], **form | {"shape": tuple(form["shape"])}) for form in forms)
            for name, forms in known.items()
        }
    segments = opened.segments()
    forms = {name: [{key: getattr(segment, key) for key in _FORM} for segment in own] for name, own in segments.items()}
    memo.write(forms)
    return segments
