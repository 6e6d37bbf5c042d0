"""What one rank holds of a model's weights, which is all that tracing needs to know of them."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from recipec.codegen.cache import cache_folder
from recipec.compiler.checkpoint import Checkpoint
from recipec.compiler.checkpoint.tensors import preview_bands
from recipec.compiler.fingerprint import source_digests
from recipec.compiler.formats.bands import Band, Bands, choose_bands
from recipec.compiler.formats.shares import rank_bands
from recipec.compiler.hashing import digest_of
from recipec.compiler.models import Model
from recipec.compiler.resolve.opening import OpenedModel
from recipec.compiler.spec import ModelSpec

_FORM = [field.name for field in fields(Band) if field.name not in ("weight", "pieces")]


@dataclass(frozen=True)
class Held:
    model: Model
    bands: Bands  # of rank 0; every rank's have the same shapes


def held(spec: ModelSpec, model: Model, stored: Bands | None) -> Held:
    bands = stored or choose_bands(model.weights, None, spec.quantize, ranks=model.ranks)
    return Held(model, rank_bands(bands, model.ranks)[0])


def previewed(opened: OpenedModel) -> Held:
    """From headers, and without the list of every expert's tensors, so that it is small. It cannot be filled."""
    checkpoint = None if opened.spec.random_weights else opened.checkpoint
    whole = held(opened.spec, opened.model, _remembered_bands(checkpoint, opened) if checkpoint else None)
    bands = {
        name: tuple(replace(band, pieces=(), rows=None, weight=replace(band.weight, parts=())) for band in own)
        for name, own in whole.bands.items()
    }
    return Held(replace(whole.model, weights={}), bands)


def _remembered_bands(checkpoint: Checkpoint, opened: OpenedModel) -> Bands:
    """Matching the third of a million tensors in a large release takes seconds, and seldom needs doing twice."""
    model, quantize = opened.model, opened.spec.quantize
    if model.standalone:  # it is small, and which weights it has depends on its checkpoint
        return preview_bands(checkpoint, model, quantize)
    spec = replace(opened.spec, origin="", host_tables=False)
    memo = cache_folder() / "layouts" / digest_of([checkpoint.files.stamp(), spec, source_digests()])
    with suppress(OSError, ValueError):
        return {
            name: tuple(Band(weight=model.weights[name], **form | {"shape": tuple(form["shape"])}) for form in forms)
            for name, forms in json.loads(memo.read_bytes()).items()
        }
    bands = preview_bands(checkpoint, model, quantize)
    forms = {name: [{key: getattr(band, key) for key in _FORM} for band in own] for name, own in bands.items()}
    with suppress(OSError):  # a read-only cache costs only time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps(forms))
    return bands
