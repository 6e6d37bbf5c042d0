"""A decoder's logical weights, their names in a checkpoint and their splits between ranks. Matrices are [out, in]."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from recipec.compiler.models.config import DecoderConfig, Layer
from recipec.compiler.weight_table import Packing, Part, Split, Weight, WeightTable
from recipec.schema.shards import StoredTensor

MTP_PREFIX = "mtp."

_HEAD = "lm_head."
_ROTARY_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_VISION_PREFIXES = ("model.visual.", "visual.")
_TEXT_PREFIXES = ("model.language_model.", "model.")


def decoder_weights(config: DecoderConfig) -> WeightTable:
    table_shape, trunk = (config.vocabulary, config.hidden), _Tables(config, "projection")
    tokens = (Split("vocab_size", config.vocabulary, rule="padded"),)
    embedding = _stacked(Part(f"{config.prefix}embed_tokens.weight", table_shape, by_rows=tokens))
    table = {
        # Random tokens must outweigh what random layers add, or every row would choose the same experts.
        "embedding": replace(embedding, random_deviation=1.0) if config.experts else embedding,
        "rope_frequencies": _frequencies(config),
    }
    for index, layer in enumerate(config.layers):
        table |= _within(f"layers.{index}", trunk.layer(f"{config.prefix}layers.{index}", layer))
    table |= trunk.ending(config.prefix)
    if not config.tied:
        table["head"] = _stacked(Part(f"{_HEAD}weight", table_shape, by_rows=tokens), packing="as_stored")
    if config.mtp:
        table |= _within("mtp", _Tables(config, "as_stored").mtp(config.mtp))
    return table


def decoder_tensors(config: DecoderConfig, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A checkpoint's tensors without the parts that are not compiled, and those that only repeat something else."""
    unused = _VISION_PREFIXES + (() if config.mtp else (MTP_PREFIX,)) if config.recurrent else ()
    tensors = {
        _respelt(name, config): tensor
        for name, tensor in stored.items()
        if not name.endswith(_ROTARY_BUFFERS) and not name.startswith(unused)
    }
    if config.tied:
        embedding = f"{config.prefix}embed_tokens."
        head = {name: tensors.pop(name) for name in list(tensors) if name.startswith(_HEAD) and name != f"{_HEAD}bias"}
        if not any(name.startswith(embedding) for name in tensors):  # some savers keep only the head of a tied pair
            tensors |= {name.replace(_HEAD, embedding): tensor for name, tensor in head.items()}
    return tensors


def _respelt(name: str, config: DecoderConfig) -> str:
    """A text model that was saved by itself may keep the names that it had beside a vision tower."""
    found = next((prefix for prefix in _TEXT_PREFIXES if name.startswith(prefix)), None)
    return config.prefix + name.removeprefix(found) if found and config.recurrent else name


class _Tables:
    """Each method takes a module's name in the checkpoint."""

    def __init__(self, config: DecoderConfig, projections: Packing) -> None:
        self.config, self.hidden, self.projections = config, config.hidden, projections

    def layer(self, module: str, layer: Layer) -> WeightTable:
        table = _within("ngrams", self.ngrams(f"{module}.ple", layer.ngram_primes)) if layer.ngram_primes else {}
        table |= self.entry("attention", f"{module}.input_layernorm", f"{module}.attn_hyper_connection")
        table |= self.delta(f"{module}.linear_attn") if layer.delta else self.attention(f"{module}.self_attn")
        table |= self.entry("mlp", f"{module}.post_attention_layernorm", f"{module}.mlp_hyper_connection")
        mlp, width = f"{module}.mlp", Split("intermediate_size", self.config.intermediate)
        return table | (self.experts(mlp) if layer.experts else self.mlp(mlp, width))

    def entry(self, name: str, norm: str, hyperconnection: str) -> WeightTable:
        """What stands between the residual and a block."""
        if self.config.streams:
            return _within(f"{name}_streams", self.streams(hyperconnection, injects=True))
        return {f"{name}_norm": self.norm(norm, self.hidden)}

    def ending(self, prefix: str) -> WeightTable:
        if self.config.streams:
            return _within("streams", self.streams(f"{prefix}hyper_connection_mixer", injects=False))
        return {"norm": self.norm(f"{prefix}norm", self.hidden)}

    def mtp(self, layer: Layer) -> WeightTable:
        hidden, streams = self.hidden, self.config.streams
        table = {
            "rope_frequencies": _frequencies(self.config),
            "token_norm": self.norm("mtp.pre_fc_norm_embedding", hidden),
            "feedback_norm": self.norm("mtp.pre_fc_norm_hidden", hidden * (streams.streams if streams else 1)),
        }
        if streams:
            table |= self.linear("token", {"mtp.fc_embedding": hidden}, hidden)
            table |= self.linear("feedback", {"mtp.fc_hidden": hidden}, hidden)
        else:
            table |= self.linear("feedback", {"mtp.fc": hidden}, 2 * hidden)
        return table | _within("layer", self.layer("mtp.layers.0", layer)) | self.ending(MTP_PREFIX)

    def attention(self, module: str) -> WeightTable:
        config, shape = self.config, self.config.attention
        queries = Split("num_attention_heads", shape.heads, shape.head_size)
        keys = Split("num_key_value_heads", shape.kv_heads, shape.head_size, "repeated")
        q, gates = self.rows(f"{module}.q_proj", queries), []
        if shape.gated:
            q, *gates = _by_head(self.rows(f"{module}.q_proj", queries, queries), shape.heads)
        parts = [q, self.rows(f"{module}.k_proj", keys), self.rows(f"{module}.v_proj", keys), *gates]
        norms = dict.fromkeys(("q_norm", "k_norm") if config.qk_norm else (), shape.head_size)
        table = {name: self.norm(f"{module}.{name}", size) for name, size in norms.items()}
        if selector := config.selector:
            rows = (selector.heads + 1) * selector.head_size
            parts.append(Part(f"{module}.indexer.index_qk_proj.weight", (rows, self.hidden)))
            for name in "qk":
                table[f"selector_{name}_norm"] = self.norm(f"{module}.indexer.{name}_layernorm", selector.head_size)
        output = self.output("o", f"{module}.o_proj", queries, config.o_bias)
        return self.product("qkv", parts, config.qkv_bias) | table | output

    def delta(self, module: str) -> WeightTable:
        shape = self.config.delta
        assert shape
        heads = Split("linear_num_value_heads", shape.value_heads)
        keys = Split("linear_num_key_heads", shape.key_heads, shape.key_size, "repeated")
        values = replace(heads, size=shape.value_size)
        if self.config.delta_by_key_head:
            qkvz = self.rows(f"{module}.in_proj_qkvz", keys, keys, values, values)
            ba = self.rows(f"{module}.in_proj_ba", heads, heads)
            parts = _by_head(qkvz, shape.key_heads) + _by_head(ba, shape.key_heads)
        else:
            outputs = {"qkv": (keys, keys, values), "z": (values,), "b": (heads,), "a": (heads,)}
            parts = [self.rows(f"{module}.in_proj_{name}", *splits) for name, splits in outputs.items()]
        return {
            **self.product("in", parts),
            "conv": _convolution(f"{module}.conv1d", shape.channels, shape.taps, keys, keys, values),
            "a_log": _vector(f"{module}.A_log", heads.count, heads, random_mean=-2.0),
            "dt_bias": _vector(f"{module}.dt_bias", heads.count, heads, random_mean=0.0),
            "delta_norm": _vector(f"{module}.norm.weight", shape.value_size, random_mean=1.0),
            **self.output("out", f"{module}.out_proj", values),
        }

    def mlp(self, module: str, width: Split) -> WeightTable:
        bias = self.config.mlp_bias
        parts = [self.rows(f"{module}.{matrix}", width) for matrix in ("gate_proj", "up_proj")]
        return self.product("gate_up", parts, bias) | self.output("down", f"{module}.down_proj", width, bias)

    def experts(self, module: str) -> WeightTable:
        shape = self.config.experts
        assert shape
        width = Split("moe_intermediate_size", shape.width)

        def of_all(fused: str, matrices: Sequence[str], part_of: Callable[[str, Split], Part]) -> Weight:
            names = itertools.product(range(shape.experts), matrices)
            parts = [part_of(f"{module}.experts.{expert}.{matrix}", width) for expert, matrix in names]
            rows, inputs = parts[0].shape
            whole = Part(f"{module}.experts.{fused}", (shape.experts, len(matrices) * rows, inputs))
            return replace(_stacked(*parts, packing="bulk"), fused=whole)

        router = [Part(f"{module}.gate.weight", (shape.experts, self.hidden))]
        if shape.shared_width:
            router.append(Part(f"{module}.shared_expert_gate.weight", (1, self.hidden)))
        table = {
            "router": _stacked(*router),
            "experts.gate_up": of_all("gate_up_proj", ("gate_proj", "up_proj"), self.rows),
            "experts.down": self.quiet(of_all("down_proj", ("down_proj",), self.columns)),
        }
        if shape.shared_width:
            shared = Split("shared_expert_intermediate_size", shape.shared_width)
            table |= _within("shared", self.mlp(f"{module}.shared_expert", shared))
        return table

    def streams(self, module: str, injects: bool) -> WeightTable:
        shape = self.config.streams
        assert shape
        width = shape.streams * self.hidden
        down = [Part(f"{module}.input_mix_weight_down.weight", (shape.rank, width))]
        if injects:
            down.append(Part(f"{module}.block_inject_weight.weight", (shape.streams, width)))
        up = Part(f"{module}.input_mix_weight_up.weight", (width, shape.rank))
        return {"norm": self.norm(f"{module}.hc_norm", width), "down": _stacked(*down), "up": _stacked(up)}

    def ngrams(self, module: str, primes: tuple[int, ...]) -> WeightTable:
        config, shape, stored = self.config, self.config.ngrams, self.config.ngram_table
        assert shape and stored and config.streams
        width, hashing = config.streams.streams * self.hidden, f"{module}.ple_embedding"
        rows, columns = -(-sum(primes) // stored.row_multiple) * stored.row_multiple, stored.width // shape.heads
        step = -(-rows // stored.shards)
        shards = (
            Part(f"{hashing}.ngram_embedding.shard_{start // step}.weight", (min(step, rows - start), columns))
            for start in range(0, rows, step)
        )
        whole = Part(f"{hashing}.ngram_embedding.weight", (rows, columns))
        # For random weights, any odd numbers do whose products with a token fit an int64.
        multipliers = tuple((2**62 // config.vocabulary // (index + 1)) | 1 for index in range(shape.longest))
        offsets = (0, *itertools.accumulate(primes[:-1]))
        projections = {f"{module}.key_proj": width, f"{module}.value_proj": self.hidden}
        return {
            "multipliers": _integers(f"{hashing}.layer_multipliers", multipliers),
            "primes": _integers(f"{hashing}.ngram_heads_vocab_sizes", primes, binding=True),
            "offsets": _integers(f"{hashing}.ngram_heads_offsets", offsets, binding=True),
            "table": replace(_stacked(*shards, packing="bulk"), fused=whole, lookup=True),
            **_Tables(config, "as_stored").linear("key_value", projections, stored.width),
            **{f"{name}_norm": self.norm(f"{module}.norm_{name}", width) for name in ("key", "query", "conv")},
            "conv": _convolution(f"{module}.conv1d", width, shape.taps),
        }

    def norm(self, module: str, size: int) -> Weight:
        weight = Weight((size,), (Part(f"{module}.weight", (size,)),), random_mean=1.0)
        return replace(weight, plus=1.0, dtype="float32") if self.config.norms_plus_one else weight

    def linear(self, name: str, rows_by_module: dict[str, int], inputs: int) -> WeightTable:
        """A product that every rank makes whole."""
        parts = [Part(f"{module}.weight", (rows, inputs)) for module, rows in rows_by_module.items()]
        return self.product(name, parts)

    def rows(self, module: str, *outputs: Split) -> Part:
        """A matrix that reads the residual."""
        rows = sum(split.count * split.size for split in outputs)
        return Part(f"{module}.weight", (rows, self.hidden), by_rows=outputs)

    def columns(self, module: str, inputs: Split) -> Part:
        """A matrix that adds to the residual."""
        return Part(f"{module}.weight", (self.hidden, inputs.count * inputs.size), by_columns=inputs)

    def output(self, name: str, module: str, inputs: Split, bias: bool = False) -> WeightTable:
        table = self.product(name, [self.columns(module, inputs)], bias)
        return table | {name: self.quiet(table[name])}

    def product(self, name: str, parts: Sequence[Part], bias: bool = False) -> WeightTable:
        table = {name: _stacked(*parts, packing=self.projections)}
        if bias:
            table[f"{name}_bias"] = _stacked(*map(_bias, parts))
        return table

    def quiet(self, weight: Weight) -> Weight:
        """With random weights and experts, all blocks together add to the residual about what one would."""
        blocks = 2 * len(self.config.layers) if self.config.experts else 1
        return replace(weight, random_deviation=weight.random_deviation / math.sqrt(blocks))


def _within(scope: str, table: WeightTable) -> WeightTable:
    return {f"{scope}.{name}": weight for name, weight in table.items()}


def _stacked(*parts: Part, packing: Packing = "never") -> Weight:
    rows = sum(sum(map(len, part.rows)) if part.rows else part.shape[0] for part in parts)
    return Weight((rows, *parts[0].shape[1:]), parts, packing=packing)


def _bias(part: Part) -> Part:
    return Part(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows, part.by_rows)


def _by_head(whole: Part, heads: int) -> list[Part]:
    """Unweaves a matrix in which each head has rows of several outputs, its `by_rows`, into one part an output."""
    parts, start, step = [], 0, whole.shape[0] // heads
    for output in whole.by_rows:
        size = output.count * output.size // heads
        rows = tuple(range(first, first + size) for first in range(start, whole.shape[0], step))
        parts.append(replace(whole, rows=rows, by_rows=(output,)))
        start += size
    return parts


def _frequencies(config: DecoderConfig) -> Weight:
    return Weight((len(config.rope_frequencies),), values=config.rope_frequencies, dtype="float32")


def _convolution(module: str, channels: int, taps: int, *splits: Split) -> Weight:
    part = Part(f"{module}.weight", (channels, 1, taps), by_rows=splits)
    return Weight((channels, taps), (part,), random_deviation=taps**-0.5)


def _vector(name: str, size: int, *splits: Split, random_mean: float) -> Weight:
    return Weight((size,), (Part(name, (size,), by_rows=splits),), dtype="float32", random_mean=random_mean)


def _integers(name: str, values: tuple[int, ...], binding: bool = False) -> Weight:
    return Weight((len(values),), (Part(name, (len(values),)),), values, "int64", binding)
