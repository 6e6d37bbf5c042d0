"""The configs of EAGLE-3, DFlash and DSpark, in the layout of each project that trains them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from recipec.compiler.models import attention_config
from recipec.compiler.models.config import DecoderConfig
from recipec.compiler.models.published import UNIMPLEMENTED, Size, refuse_unimplemented, typed_layers, validated
from recipec.compiler.models.shapes import BlockShape, Confidence, MarkovKind
from recipec.compiler.spec import ModelSpec
from recipec.compiler.wording import listed, shown
from recipec.schema.errors import CheckpointError

KINDS = ("eagle3", "dflash", "dspark")


_FAMILIES = ("llama", "qwen3")
_SECTIONS = ("transformer_layer_config", "dflash_config", "eagle_config")
_OTHER_DESIGNS = ("peagle", "dflash2", "xpress", "dspine")
_UNIMPLEMENTED = UNIMPLEMENTED | {
    "is_causal": (True, False),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "use_aux_hidden_state": (True,),
}


class Format(NamedTuple):
    kind: str
    layout: Literal["original", "speculators", "deepspec"]


ORIGINAL_EAGLE = Format("eagle3", "original")


@dataclass(frozen=True)
class Eagle3Shape:
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the taps
    fc_norm: bool  # one for each
    norm_output: bool


@dataclass(frozen=True)
class BlockMask:
    """What a block's rows see in one layer: see `ops.standalone.attend_block`."""

    causal: bool = False
    reach: int = 0
    slides: bool = False


@dataclass(frozen=True)
class Standalone:
    """What a stand-alone drafter has beside a decoder's geometry."""

    shape: Eagle3Shape | BlockShape
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_hidden: int
    vocabulary: int  # rows of its head
    masks: tuple[BlockMask, ...] = ()  # by layer


class _Published(BaseModel):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    num_target_layers: Size | None = None
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class _PublishedBlock(BaseModel):
    block_size: int = Field(gt=0, le=64)
    mask_token_id: NonNegativeInt
    markov_rank: int = Field(ge=0, le=4096)
    markov_head_type: MarkovKind = "vanilla"
    enable_confidence_head: bool
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    sliding_window_non_causal: bool = False
    is_causal: bool | None = None


KEYS = (*_Published.model_fields, *_PublishedBlock.model_fields, *_SECTIONS, *_UNIMPLEMENTED)


def lifted(config: dict[str, Any]) -> dict[str, Any]:
    """With the values of a drafter's nested sections at the top level too, where a recipe can override them."""
    for section in _SECTIONS:
        if isinstance(nested := config.get(section), dict):
            config = config | {key: value for key, value in nested.items() if key != "architectures"}
    return config


def recognise(spec: ModelSpec) -> Format | None:
    """None for an ordinary model, and for an original EAGLE-3 whose config does not tell."""
    config = spec.config
    architectures, declared = str(config.get("architectures")), config.get("speculators_model_type")
    other = next((name for name in _OTHER_DESIGNS if name in architectures.lower()), None)
    if (found := declared or other) and found not in KINDS:
        raise CheckpointError(
            f"{spec.origin}: the drafter {shown(found)} is not implemented; recipec supports {listed(KINDS, 'and')}"
        )
    if declared:
        return Format(declared, "speculators")
    if "Qwen3Eagle3Model" in architectures:
        return Format("eagle3", "deepspec")
    if "Qwen3DSparkModel" in architectures:
        return Format("dspark" if config.get("markov_rank") else "dflash", "deepspec")
    if "dflash_config" in config:
        return Format("dflash", "original")
    return (
        ORIGINAL_EAGLE
        if "eagle3" in architectures.lower() or config.keys() & {"eagle_config", "draft_vocab_size"}
        else None
    )


def read_config(spec: ModelSpec, target: DecoderConfig) -> tuple[DecoderConfig, Standalone]:
    found, origin = recognise(spec) or ORIGINAL_EAGLE, spec.origin
    refuse_unimplemented(spec.config, origin, _UNIMPLEMENTED)
    if (family := spec.config.get("model_type", "qwen3" if found.layout == "deepspec" else "llama")) not in _FAMILIES:
        raise CheckpointError(
            f"{origin}: {found.kind} with layers of model_type {shown(family)} is not implemented; "
            f"recipec supports {listed(_FAMILIES, 'and')}"
        )
    # Past the positions that it was trained on a drafter only guesses worse, so its limit does not bind.
    config = replace(attention_config.read_config(spec, family), max_positions=target.max_positions, tied=False)
    published = validated(_Published, spec.config, f"{origin}: ")
    _check_fit(published, config, target, origin)
    taps = _taps(spec, found, published, len(config.layers), len(target.layers))
    vocabulary = published.draft_vocab_size or config.vocabulary
    if found.kind == "eagle3":
        if published.norm_before_fc and published.fc_norm:
            raise CheckpointError(f"{origin}: norm_before_fc and fc_norm are both set; a drafter has at most one")
        shape = Eagle3Shape(
            published.norm_before_residual, published.norm_before_fc, published.fc_norm, published.norm_output
        )
        return config, Standalone(shape, taps, target.hidden, vocabulary)
    block, masks = _block(spec, found, config)
    config = replace(config, qk_norm=True, mlp_bias=False, sliding_window=None)  # Qwen3's layers, whatever it says
    return config, Standalone(block, taps, target.hidden, vocabulary, masks)


def _check_fit(published: _Published, config: DecoderConfig, target: DecoderConfig, origin: str) -> None:
    if target.recurrent:
        raise CheckpointError(
            f"{origin}: a stand-alone drafter for a recurrent target is not implemented; use its own, or kind copy"
        )
    pairs = {
        "hidden size": (published.target_hidden_size or config.hidden, target.hidden),
        "vocabulary": (config.vocabulary, target.vocabulary),
        "layer count": (published.num_target_layers or len(target.layers), len(target.layers)),
    }
    for what, (expected, actual) in pairs.items():
        if expected != actual:
            raise CheckpointError(
                f"{origin}: this drafter was made for a target whose {what} is {expected}, and this target's is "
                f"{actual}; use a drafter that was trained for it"
            )
    if (published.draft_vocab_size or 0) > config.vocabulary:
        raise CheckpointError(
            f"{origin}: draft_vocab_size is {published.draft_vocab_size}, above vocab_size, {config.vocabulary}"
        )


def _taps(spec: ModelSpec, found: Format, published: _Published, own_layers: int, layers: int) -> tuple[int, ...]:
    """speculators names a tap by the layer that it enters, and the others by the layer that it leaves."""
    key, offset = "target_layer_ids", 1
    if found.layout == "speculators":
        key, offset = ("eagle_" if found.kind == "eagle3" else "") + "aux_hidden_state_layer_ids", 0
    elif found == ORIGINAL_EAGLE:
        key = "eagle_aux_hidden_state_layer_ids"
    if ids := getattr(published, key):
        taps = [index + offset for index in ids]
    elif found.kind == "eagle3" and found.layout != "deepspec":
        taps = [2, layers // 2, layers - 3]
    elif found.layout == "original":  # DFlash spreads them evenly
        steps = own_layers - 1
        taps = [1 + round(1 + i * (layers - 4) / steps) for i in range(own_layers)] if steps else [1 + layers // 2]
    else:
        raise CheckpointError(f"{spec.origin}: {key} is missing")
    if outside := [tap for tap in taps if not 0 <= tap < layers]:
        raise CheckpointError(
            f"{spec.origin}: this drafter reads the input of layer {outside[0]}, and the target has layers 0 to "
            f"{layers - 1}; use a drafter that was trained for it"
        )
    return tuple(taps)


def _block(spec: ModelSpec, found: Format, config: DecoderConfig) -> tuple[BlockShape, tuple[BlockMask, ...]]:
    origin, is_dspark = spec.origin, found.kind == "dspark"
    sizes = {"original": {"block_size": 16}, "speculators": {"block_size": 8}, "deepspec": {}}[found.layout]
    defaults = {"markov_rank": 256 if is_dspark else 0, "sample_from_anchor": is_dspark or found.layout == "deepspec"}
    defaults["enable_confidence_head"] = is_dspark
    block = validated(_PublishedBlock, sizes | defaults | spec.config, f"{origin}: ")
    first_row = 0 if block.sample_from_anchor else 1
    reads: Confidence = "with_markov" if block.confidence_head_with_markov and block.markov_rank else "alone"
    heads = block.markov_rank, block.markov_head_type, reads if block.enable_confidence_head else None
    shape = BlockShape(block.block_size, block.mask_token_id, first_row, *heads)
    if shape.mask_token >= config.vocabulary:
        raise CheckpointError(f"{origin}: mask_token_id is {shape.mask_token}; ids end at {config.vocabulary - 1}")
    if not shape.drafts:
        raise CheckpointError(f"{origin}: block_size is 1, which leaves no row to draft")
    count = len(config.layers)
    known = {"full_attention"} if found.layout == "deepspec" else {"full_attention", "sliding_attention"}
    kinds = typed_layers("layer_types", block.layer_types or ["full_attention"] * count, count, known, origin)
    return shape, tuple(_mask(block, found, kind == "sliding_attention", origin) for kind in kinds)


def _mask(block: _PublishedBlock, found: Format, sliding: bool, origin: str) -> BlockMask:
    window = block.sliding_window if sliding else None
    if found.layout != "original":
        return BlockMask(not block.sliding_window_non_causal, window) if window else BlockMask()
    if window and window < max(2, block.block_size):
        raise CheckpointError(f"{origin}: a sliding_window of {window}, shorter than the block, is not implemented")
    causal = sliding if block.is_causal is None else block.is_causal
    return BlockMask(causal, window - 1, slides=True) if window else BlockMask(causal)
