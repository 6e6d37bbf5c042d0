"""Every kind of program, written once for all models and drafters."""

from collections.abc import Sequence

from recipec import ops
from recipec.compiler.drafters.base import Drafter, Verified
from recipec.compiler.ir.graph import Graph, Storage
from recipec.compiler.ir.rows import Lanes, Packing, Rows, Spans, gather_rows, pack_rows
from recipec.compiler.layers import sampler
from recipec.compiler.layers.sampler import COUNTS, Distributions
from recipec.compiler.models.model import Model
from recipec.compiler.passes.activations import multiply_in_fp8
from recipec.compiler.passes.chain_verifier import reverify
from recipec.schema import records
from recipec.schema.buffers import Arena, Buffer, pages_for
from recipec.schema.manifest import Entry
from recipec.schema.records import Order

_LAST_VECTOR = "target.last_vector"  # what the head needs of a prompt's last row


def declare_requests(storage: Storage, vocabulary: int, context: int, catalog: Sequence[Entry]) -> None:
    """Declares what any request keeps in its slot, and the frames through which the host drives it."""
    storage.declare(records.REQUEST, "state", "slots", "int32", (records.Request.SIZE,))
    storage.declare(records.SETTINGS, "state", "slots", "float32", (records.Setting.SIZE,))
    storage.declare(records.PAGE_TABLE, "state", "slots", "int32", (pages_for(context),))
    storage.declare(records.TEXT, "state", "slots", "int32", (context,))
    storage.declare(records.LOGIT_BIAS, "state", "slots", "float32", (vocabulary,))
    storage.declare(COUNTS, "state", "slots", "int32", (vocabulary,))
    lanes, cells = max(entry.lanes for entry in catalog), max(entry.cells for entry in catalog)
    scored = (max(entry.scored_rows for entry in catalog), 1 + records.MAX_LOGPROBS)
    storage.declare(records.ORDERS, "input", "frames", "int32", (lanes, Order.SIZE))
    storage.declare(records.MASKS, "input", "frames", "int32", (cells, -(-vocabulary // 32)))
    storage.declare(records.COMPLETIONS, "output", "frames", "int32", (lanes, records.Completion.SIZE))
    storage.declare(records.LOGPROB_TOKENS, "output", "frames", "int32", scored)
    storage.declare(records.LOGPROB_VALUES, "output", "frames", "float32", scored)


def init(graph: Graph) -> None:
    """Readies a slot whose request, settings, text and page table the host has written."""
    graph.phase = "commit"
    graph.emit(
        ops.batch.transaction.count_prompt,
        orders=graph[records.ORDERS],
        request=graph[records.REQUEST],
        text=graph[records.TEXT],
        counts=graph[COUNTS],
    )


def snapshot(graph: Graph) -> None:
    """This and `restore` copy all the state that has been declared, so they are traced last."""
    _copy_state(graph, "recurrent", Order.SOURCE, Order.TARGET)


def restore(graph: Graph) -> None:
    _copy_state(graph, "recurrent", Order.SOURCE, Order.TARGET)
    _copy_state(graph, "pages", Order.SOURCE_PAGE, Order.TARGET_PAGE)


def decode(graph: Graph, target: Model, drafter: Drafter | None, entry: Entry, verifier: str) -> None:
    """Emits one round. With no drafter, it is a step of ordinary decoding."""
    packing = Packing(entry.rows, entry.draws) if entry.rows else None
    spans = _open_spans(graph, Lanes(entry.batch, entry.width), packing=packing)
    q = drafter.draft(graph, spans, entry.drafts) if drafter else None
    if entry.drafts:
        text, completions = graph[records.TEXT], graph[records.COMPLETIONS]
        graph.emit(ops.speculation.drafting.show_drafts, spans=spans.table, text=text, completions=completions)
    graph.phase = "verify"
    rows = pack_rows(graph, spans, "inputs")
    x = target.body(graph, rows)
    logits = target.head(graph, rows, x, records.LOGITS)
    _accept_and_commit(graph, spans, rows, logits, q, verifier)
    _settle_state(graph, spans, drafter, Verified(rows, x))
    sampler.report_logprobs(graph, rows, logits)


def prefill(graph: Graph, target: Model, drafter: Drafter | None, entry: Entry, in_fp8: bool) -> None:
    """Consumes a chunk of one prompt, and samples if the prompt ends there. A mixed graph has rounds beside it."""
    rounds = [Lanes(entry.batch, 1)] if entry.kind == "mixed" else []
    spans = _open_spans(graph, *rounds, Lanes(1, entry.width, prompt=True))
    if drafter:
        drafter.draft(graph, spans, drafts=0)
    graph.phase = "verify"
    rows, first = pack_rows(graph, spans, "inputs"), len(graph.ops)
    x = target.body(graph, rows)
    if in_fp8:
        multiply_in_fp8(graph, first)
    last = pack_rows(graph, spans, "last")
    last_x = gather_rows(graph, x, rows, last)
    vector = graph.recurrent_state(_LAST_VECTOR, x.shape[1:], x.dtype)
    graph.emit(ops.batch.state.keep_rows, x=last_x, rows=last.table, count=last.count, state=vector)
    if entry.kind == "scored_prefill":
        scored, logits = rows, target.head(graph, rows, x)
        _accept_and_commit(graph, spans, last, gather_rows(graph, logits, rows, last))
    else:
        scored, logits = last, target.head(graph, last, last_x, records.LOGITS)
        _accept_and_commit(graph, spans, last, logits)
    _settle_state(graph, spans, drafter, Verified(rows, x))
    sampler.report_logprobs(graph, scored, logits)


def resume(graph: Graph, target: Model, drafter: Drafter | None) -> None:
    """Stands in for the prefill of a restored prompt's last token."""
    spans = _open_spans(graph, Lanes(1, 1, prompt=True))
    graph.phase = "verify"
    last, vector = pack_rows(graph, spans, "last"), graph[_LAST_VECTOR]
    x = graph.scratch("recalled", (1, *vector.shape), vector.dtype)
    graph.emit(ops.batch.state.recall_rows, state=vector, rows=last.table, count=last.count, out=x)
    logits = target.head(graph, last, x, records.LOGITS)
    _accept_and_commit(graph, spans, last, logits)
    _settle_state(graph, spans, drafter, None)
    sampler.report_logprobs(graph, last, logits)


def _open_spans(graph: Graph, *layout: Lanes, packing: Packing | None = None) -> Spans:
    graph.phase = "draft"
    table = graph.scratch("spans", (sum(lanes.batch for lanes in layout), records.Span.SIZE), "int32")
    graph.emit(
        ops.batch.transaction.open_spans, orders=graph[records.ORDERS], request=graph[records.REQUEST], spans=table
    )
    return Spans(table, layout, packing)


def _accept_and_commit(
    graph: Graph,
    spans: Spans,
    rows: Rows,
    logits: Buffer,
    q: Distributions | None = None,
    verifier: str = "generated",
) -> None:
    graph.phase = "commit"
    p = Distributions.allocate(graph, "target", cells=sum(lanes.batch * lanes.width for lanes in rows.layout))
    sampler.filter_logits(graph, rows, logits, into=p, masks=graph[records.MASKS])
    sampled = sampler.verify_drafts(graph, rows, p, q)
    if verifier == "flashinfer":
        reverify(graph, rows, p, q, sampled)
    graph.emit(
        ops.batch.transaction.commit,
        spans=spans.table,
        rows=rows.table,
        lanes=rows.lanes,
        sampled=sampled,
        request=graph[records.REQUEST],
        text=graph[records.TEXT],
        counts=graph[COUNTS],
        completions=graph[records.COMPLETIONS],
    )


def _settle_state(graph: Graph, spans: Spans, drafter: Drafter | None, verified: Verified | None) -> None:
    """Brings the state that rejected rows would spoil up to the accepted count, and saves it at a page boundary."""
    if drafter:
        drafter.absorb(graph, spans, verified)
    if spans.layout[0].prompt:
        return
    written = dict.fromkeys(name for op in graph.ops for name in op.writes.values() if graph[name].arena == "recurrent")
    for name in [name for name in written if name != _LAST_VECTOR and name not in graph.commits]:
        operands = {"orders": graph[records.ORDERS], "spans": spans.table, "request": graph[records.REQUEST]}
        graph.emit(ops.batch.state.keep_boundary, state=graph[name], batch=spans.layout[0].batch, **operands)
    for commit in graph.commits.values():
        commit(spans.table)


def _copy_state(graph: Graph, arena: Arena, source: int, target: int) -> None:
    graph.phase = "commit"
    for state in graph.storage.buffers.values():
        if state.arena == arena:
            orders = graph[records.ORDERS]
            graph.emit(ops.batch.state.copy_block, orders=orders, state=state, source=int(source), target=int(target))
