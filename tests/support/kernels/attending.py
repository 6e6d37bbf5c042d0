"""Takes an attention layer through several steps of several requests, from poisoned caches."""

import torch

from recipec import ops
from recipec.compiler.ir.rows import Spans, pack_rows
from recipec.compiler.layers import Blocks
from recipec.compiler.layers.attention import attention, rope_angles
from recipec.compiler.layers.kv_cache import ring_pages
from recipec.compiler.layers.selection import Selector
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from recipec.schema.records import MAX_WIDTH, Span

EPS = 1e-6
HIDDEN = 48  # of the reference layers


class Layer:
    """The second of two layers. Lane i has the slot `lanes` - 1 - i, and the slots' pages are shuffled."""

    def __init__(self, case, shape, rotary, lanes, context, selector=None, shift=0, fp8=False, ring=False):
        self.case, self.shape, self.selector, self.shift, self.lanes = case, shape, selector, shift, lanes
        self.columns = (shape.heads * (1 + shape.gated) + 2 * shape.kv_heads) * shape.head_size
        self.table = torch.randperm(lanes * pages_for(context), generator=case.generator).view(lanes, -1)
        self.selection, self.storage, self.ring = None, case.graph.storage, ring
        self.storage.fp8_cache = fp8
        case.given(records.PAGE_TABLE, self.table, "slots")
        case.given(records.TEXT, torch.zeros(lanes, context + 1, dtype=torch.int32), "slots")
        case.given("another layer", torch.zeros(self.table.numel(), 64), "pages")
        self.weights = {"frequencies": 10000 ** -(torch.arange(0, rotary, 2) / rotary)}
        sizes = {"": shape.head_size}
        if selector:
            self.columns += (selector.heads + 1) * selector.head_size
            sizes["selector_"] = selector.head_size
            ring = (lanes, 2, selector.group - 1 + MAX_WIDTH, selector.head_size)
            self.raw_keys = torch.full(ring, torch.nan)
            case.given("net.raw_keys", self.raw_keys, "recurrent")
        for prefix, size in sizes.items():
            self.weights |= {prefix + name: 1 + case.noise(size, scale=0.2) for name in ("q_norm", "k_norm")}
        if shape.sinks:
            self.weights["sinks"] = 2 + case.noise(shape.heads)
        if fp8:
            self.weights |= {"k_scale": 0.3 * torch.linspace(1, 2, shape.kv_heads), "v_scale": torch.tensor([0.7])}
        for name, values in self.weights.items():
            case.given(f"net.{name}", values, dtype="float32")

    def poison(self, rows):
        """Rows that stand below 0 may hold anything. Their gates are finite here, so that their outputs are zeros."""
        poisoned = torch.full((rows, self.columns), torch.nan)
        if self.shape.gated:
            queries, first = (heads * self.shape.head_size for heads in (self.shape.heads, 2 * self.shape.kv_heads))
            poisoned[:, queries + first : 2 * queries + first] = 0
        return poisoned

    def invent_history(self, lengths):
        """Noise in all that the requests would have stored below these positions, and nowhere else."""
        case, pages = self.case, self.table.numel()
        outer = (self.lanes, 2, ring_pages(self.shape.window)) if self.ring else (pages,)
        cache = torch.full((*outer, 2, self.shape.kv_heads, PAGE_TOKENS, self.shape.head_size), torch.nan)
        if selector := self.selector:
            keys = torch.full((pages, PAGE_TOKENS // selector.group, selector.head_size), torch.nan)
            case.given("net.compressed_keys", keys, "pages")
        for slot, length in enumerate(reversed(lengths)):
            past = torch.arange(length)[self.shift :]
            page, entry = self.table[slot, past // PAGE_TOKENS], past % PAGE_TOKENS
            entries = case.noise(len(past), 2, self.shape.kv_heads, self.shape.head_size)
            if self.ring:
                newest = past >= (length - self.shape.window) // PAGE_TOKENS * PAGE_TOKENS
                cache[slot, 1][past[newest] // PAGE_TOKENS % outer[2], :, :, entry[newest]] = entries[newest]
            else:
                cache[page, :, :, entry] = entries
            if selector:
                closing = slice(selector.group - 1, None, selector.group)
                keys[page[closing], entry[closing] // selector.group] = case.noise(len(past[closing]), keys.shape[2])
                recent = past[1 - selector.group :]
                self.raw_keys[slot, 1, recent % self.raw_keys.shape[2]] = case.noise(len(recent), keys.shape[2])
        values, dtype = (
            (cache.to(torch.float8_e4m3fn).view(torch.uint8), "uint8") if self.storage.fp8_cache else (cache, None)
        )
        buffer = case.given("net.kv", values, "recurrent" if self.ring else "pages", dtype)
        self.storage.kv_rings |= {"net": (buffer, 1)} if self.ring else {}

    def step(self, layout, work, reuse=False):
        """`work` has (position, projected rows) or None for each lane. Returns the buffer of the packed outputs."""
        case, graph = self.case, self.case.graph
        spans = torch.zeros(self.lanes, Span.SIZE, dtype=torch.int32)
        for lane, job in enumerate(work):
            spans[lane, :3] = torch.tensor([self.lanes - 1 - lane, job[0], len(job[1])] if job else [-1, 0, 0])
        rows = pack_rows(graph, Spans(case.given(f"spans{len(graph.ops)}", spans), layout), "inputs")
        live = torch.cat([job[1] for job in work if job])
        padding = torch.full((rows.capacity - len(live), self.columns), torch.nan)
        projected = case.given(f"projected{len(graph.ops)}", torch.cat([live, padding]))
        net = Blocks(graph, rows, "net")
        angles = rope_angles(net, "frequencies", self.shift)
        if self.selector and not reuse:
            selector = Selector(net, self.selector, 2, "frequencies", EPS, self.shift)
            emitted = len(graph.ops)
            selector(net, projected, angles)
            del graph.ops[emitted:]  # those of the first layer
            self.selection = selector(net, projected, angles)
        selection = self.selection.reused() if reuse else self.selection
        return attention(net, projected, angles, self.shape, EPS, shift=self.shift, selection=selection)

    def check_kernels(self, layout, lanes):
        """One step on noise. `lanes` are (position, rows) pairs, or None for padding."""
        self.invent_history([lane[0] if lane else 0 for lane in lanes])
        work = [lane and (lane[0], self.case.noise(lane[1], self.columns, scale=1.5)) for lane in lanes]
        for position, rows in filter(None, work):
            if position < self.shift:
                rows[:1] = self.poison(1)
        self.step(layout, work)
        fuse_attention(self.case.graph)
        self.case.check()

    def kept(self, *arguments, **options):
        """As `step`, but the outputs outlive the program."""
        graph = self.case.graph
        mixed = self.step(*arguments, **options)
        last = next(op.reads for op in reversed(graph.ops) if "count" in op.reads)
        out = graph.result(f"out{len(graph.ops)}", mixed.shape, mixed.dtype)
        rows = {"x_lanes": graph[last["lanes"]], "rows": graph[last["rows"]], "count": graph[last["count"]]}
        graph.emit(ops.batch.rows.gather_rows, x=mixed, out=out, **rows)
        return out


def share_weights(layer, module):
    """Gives a transformers attention module this layer's norms, and has it end before its output projection."""
    module.o_proj = torch.nn.Identity()
    norms = {"q_norm": module.q_norm, "k_norm": module.k_norm}
    if layer.selector:
        norms |= {"selector_q_norm": module.indexer.q_layernorm, "selector_k_norm": module.indexer.k_layernorm}
    for name, norm in norms.items():
        norm.weight.data = layer.weights[name] - 1
    return module.requires_grad_(False)


def projected_by(module, x):
    queries, gates = module.q_proj(x).unflatten(1, (-1, 2, module.head_dim)).unbind(2)
    parts = [queries.flatten(1), module.k_proj(x), module.v_proj(x), gates.flatten(1)]
    return torch.cat(parts + ([module.indexer.index_qk_proj(x)] if hasattr(module, "indexer") else []), dim=1)
