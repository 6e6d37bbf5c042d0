"""Records ops over buffers. Model, drafter and round code all write to a Graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from recipec import ops
from recipec.schema.buffers import Arena, Buffer, DType, Kind, aligned
from recipec.schema.layouts import LAYOUTS, Layout
from recipec.schema.program import Attribute, Op, Phase


@dataclass(frozen=True)
class Matrix:
    """A weight in one of the layouts of `ops.matmul.layouts`."""

    weight: Buffer
    layout: Layout = "plain"
    scales: Buffer | None = None
    factors: Buffer | None = None
    order: Buffer | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """With any padding."""
        rows, columns = self.weight.shape
        return rows, columns * LAYOUTS[self.layout].item_columns

    @property
    def operands(self) -> dict[str, Buffer | str | None]:
        """Under the names that every op which reads a matrix gives them."""
        layout = None if self.layout == "plain" else self.layout
        return {
            "weight": self.weight,
            "scales": self.scales,
            "factors": self.factors,
            "order": self.order,
            "layout": layout,
        }


@dataclass
class Storage:
    """The buffers that all programs share, each placed when it is first declared."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    sizes: dict[Arena, int] = field(default_factory=dict)
    # Weights that are not one plain buffer. Stacked tensors that differ in layout make several segments of rows.
    quantized: dict[str, tuple[Matrix, ...]] = field(default_factory=dict)
    fp8_cache: bool = False  # keys and values are stored as E4M3 codes
    # By the scope of a window layer that has no pages: the buffer that holds its ring, and its index there.
    kv_rings: dict[str, tuple[Buffer, int]] = field(default_factory=dict)

    def declare(self, name: str, kind: Kind, arena: Arena, dtype: DType, shape: Sequence[int]) -> Buffer:
        if name not in self.buffers:
            self.buffers[name] = Buffer(name, kind, arena, dtype, tuple(shape), self.sizes.get(arena, 0))
            self.sizes[arena] = aligned(self.buffers[name].end)
        return self.buffers[name]


@dataclass
class Graph:
    """One program in the making. Its scratch has no offsets until the arena planner has run."""

    storage: Storage
    dtype: DType  # of weights, activations and caches
    ranks: int = 1  # that all run this program, each on its share of the weights
    phase: Phase = "verify"  # of the ops that are emitted next
    ops: list[Op] = field(default_factory=list)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    seams: set[str] = field(default_factory=set)  # buffers that no fusion may reach across
    taps: dict[str, Buffer] = field(default_factory=dict)  # activations that a model shows to a drafter
    # By the name of recurrent state that a round leaves as it found it. Each gets the spans once their accepted counts
    # are in the requests, and emits what advances that state and writes it to Order.SPARE at a page boundary.
    commits: dict[str, Callable[[Buffer], None]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers.get(name) or self.storage.buffers[name]

    def scratch(self, label: str, shape: Sequence[int], dtype: DType | None = None) -> Buffer:
        name = f"{label}#{len(self.buffers)}"
        self.buffers[name] = Buffer(name, "scratch", "scratch", dtype or self.dtype, tuple(shape))
        return self.buffers[name]

    def result(self, name: str, shape: Sequence[int], dtype: DType) -> Buffer:
        """Returns an output that the host can read until the next program runs."""
        offset = max((aligned(other.end) for other in self.buffers.values() if other.arena == "results"), default=0)
        self.buffers[name] = Buffer(name, "output", "results", dtype, tuple(shape), offset)
        return self.buffers[name]

    def paged_state(self, name: str, shape: Sequence[int], dtype: DType | None = None) -> Buffer:
        """Declares state that grows with the text; `shape` is that of one page."""
        return self.storage.declare(name, "state", "pages", dtype or self.dtype, shape)

    def recurrent_state(self, name: str, shape: Sequence[int], dtype: DType) -> Buffer:
        """Declares a model's state of fixed size, which a snapshot saves; `shape` is that of one request."""
        return self.storage.declare(name, "state", "recurrent", dtype, shape)

    def slot_state(self, name: str, shape: Sequence[int], dtype: DType) -> Buffer:
        """Declares state that a request makes afresh even when its prompt is cached. It must be 32-bit."""
        return self.storage.declare(name, "state", "slots", dtype, shape)

    def emit(self, function: Callable[..., None], **arguments: Buffer | Attribute | None) -> None:
        """Appends a call of an op. An argument that is None is left out."""
        from recipec.ops.registry import Access  # it imports torch, which only tracing may wait for

        access = ops.OPS[function.__name__].access
        buffers = {name: value.name for name, value in arguments.items() if isinstance(value, Buffer)}
        self.ops.append(
            Op(
                name=function.__name__,
                phase=self.phase,
                reads={name: buffer for name, buffer in buffers.items() if Access.READ in access[name]},
                writes={name: buffer for name, buffer in buffers.items() if Access.WRITE in access[name]},
                attributes={name: value for name, value in arguments.items() if isinstance(value, Attribute)},
            )
        )

    def zero_at_start(self, buffer: Buffer) -> None:
        """Clears it before every op that the graph has so far."""
        self.emit(ops.layers.fill.fill_bytes, out=buffer, seed=0, mask=0, base=0)
        self.ops.insert(0, replace(self.ops.pop(), phase=self.ops[0].phase))
