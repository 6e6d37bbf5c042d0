"""Every kind of program, written once for all models and drafters."""

from recipec import ops
from recipec.compiler import sampler
from recipec.compiler.drafters.base import Drafter
from recipec.compiler.graph import Graph, Storage
from recipec.compiler.network import Network
from recipec.compiler.rows import Rows, gather_rows, pack_rows
from recipec.compiler.sampler import COUNTS, Distributions
from recipec.schema import records
from recipec.schema.buffers import Buffer, pages_for


def declare_requests(storage: Storage, vocabulary: int, context: int, lanes: int) -> None:
    """What every request keeps in its slot, whatever the model, and the frames through which the host drives it."""
    storage.declare(records.REQUEST, "state", "slots", "int32", (records.Request.SIZE,))
    storage.declare(records.SETTINGS, "state", "slots", "float32", (records.Setting.SIZE,))
    storage.declare(records.PAGE_TABLE, "state", "slots", "int32", (pages_for(context),))
    storage.declare(records.TEXT, "state", "slots", "int32", (context,))
    storage.declare(records.LOGIT_BIAS, "state", "slots", "float32", (vocabulary,))
    storage.declare(COUNTS, "state", "slots", "int32", (vocabulary,))
    storage.declare(records.ORDERS, "input", "frames", "int32", (lanes, records.Order.SIZE))
    storage.declare(records.COMPLETIONS, "output", "frames", "int32", (lanes, records.Completion.SIZE))


def init(graph: Graph) -> None:
    """Readies a slot whose request, settings, text and page table the host has written."""
    graph.phase = "commit"
    graph.emit(
        ops.transaction.count_prompt,
        orders=graph[records.ORDERS],
        request=graph[records.REQUEST],
        text=graph[records.TEXT],
        counts=graph[COUNTS],
    )


def prefill(graph: Graph, target: Network, drafter: Drafter | None, chunk: int) -> None:
    """Consumes one chunk of one prompt, and samples the first token if the prompt ends there."""
    spans = _open_spans(graph, batch=1)
    rows = pack_rows(graph, spans, "inputs", chunk)
    if drafter:
        drafter.read_prompt(graph, rows)
    x = target.body(graph, rows)
    last = pack_rows(graph, spans, "last", width=1)
    logits = target.head(graph, last, gather_rows(graph, x, rows, last), records.LOGITS)
    _accept_and_commit(graph, spans, last, logits, drafter, q=None)


def decode(graph: Graph, target: Network, drafter: Drafter | None, batch: int, width: int) -> None:
    """One round. With no drafter, it is a step of ordinary decoding."""
    graph.phase = "draft"
    spans = _open_spans(graph, batch)
    q = drafter.draft(graph, spans, width - 1) if drafter else None
    graph.phase = "verify"
    rows = pack_rows(graph, spans, "inputs", width)
    logits = target.head(graph, rows, target.body(graph, rows), records.LOGITS)
    _accept_and_commit(graph, spans, rows, logits, drafter, q)


def _open_spans(graph: Graph, batch: int) -> Buffer:
    spans = graph.scratch("spans", (batch, records.Span.SIZE), "int32")
    graph.emit(ops.transaction.open_spans, orders=graph[records.ORDERS], request=graph[records.REQUEST], spans=spans)
    return spans


def _accept_and_commit(
    graph: Graph, spans: Buffer, rows: Rows, logits: Buffer, drafter: Drafter | None, q: Distributions | None
) -> None:
    graph.phase = "commit"
    p = Distributions.allocate(graph, "target", cells=rows.capacity)
    sampler.filter_logits(graph, rows, logits, into=p)
    graph.emit(
        ops.transaction.commit,
        spans=spans,
        rows=rows.table,
        lanes=rows.lanes,
        sampled=sampler.verify_drafts(graph, rows, p, q),
        request=graph[records.REQUEST],
        text=graph[records.TEXT],
        counts=graph[COUNTS],
        completions=graph[records.COMPLETIONS],
    )
    if drafter:
        drafter.absorb(graph, spans)
