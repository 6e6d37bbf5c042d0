"""Lowers the gated delta rule: one launch for a layer of a round, three for one of a prompt, and one for a commit."""

from functools import partial

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.kernels.recurrent.rings import ring_constants
from recipec.codegen.site import Site, blocks, lowers
from recipec.ops.recurrent import delta as ops
from recipec.schema.records import MAX_WIDTH
from recipec.schema.targets import SHARED_KIB

_STEP_WARPS = 8  # for a whole head, whose norm needs all its values
_FEW_LANES = 8  # up to here, where the blocks land matters more than how many run at once
_STEP_REGISTERS = 128  # so that a block fits beside another, or beside the matmul before it
_NARROW_ROUND = 8  # rows, whose inputs fit those registers beside the matrix
_WIDE_STEP_REGISTERS = 168
_COMMIT_VALUES = 32  # to a block, and so a line of a record's corrections
_COMMIT_WARPS = 4
_SOLVE_WARPS = 4
_SOLVE_BLOCKS = 512  # from here on, a block does once what the heads of a group share
_STRETCH_ROWS = 16  # float32 holds the decay over half of them, and its inverse, down to a floor of -10
_SCAN_VALUES = {"bfloat16": 64, "float32": 16}  # to a block
_SCAN_WARPS = 4
_SCAN_STAGE_KIB = 72  # of shared memory for each stage, with room to spare
_SM90_SCAN_BUFFERS = 3
_SM90_SCAN_REGISTERS = 232
_GATE_ROWS = 16


@lowers(ops.delta_steps)
def delta_steps(site: Site) -> None:
    channels, taps = site["conv"]
    batch, width = site.integers("batch", "width").values()
    assert "records" in site or width == 1, "a wider round cannot advance the matrices in place"
    site.launch(
        "delta_steps",
        [site["state"][1], batch],
        _geometry(site, _key_heads(site, channels)),
        ring_constants(site),
        warps=_STEP_WARPS,
        registers=_STEP_REGISTERS if width <= _NARROW_ROUND or batch > _FEW_LANES else _WIDE_STEP_REGISTERS,
        spread=batch <= _FEW_LANES,
        contract=False,
        early=["lanes", "state", "ring", "conv", "a_log", "dt_bias", "norm"],
        scalars=site.integers("layer", "first_lane") | {"capacity": site["out"][0]},
        attributes=["gate", "eps", "checkpoints"],
        stride=site["projected"][1],
        taps=taps,
        width=power_of_two(width),
        step_warps=_STEP_WARPS,
    )


@lowers(ops.delta_chunks)
def delta_chunks(site: Site) -> None:
    """All that does not need the matrix is solved for every chunk at once. Only the scan walks them in order."""
    _, heads, value_size, key_size = site["state"]
    batch, width = site.integers("batch", "width").values()
    chunk, dtype = ops.CHUNK_ROWS, site.buffers["mixed"].dtype
    chunks, key_heads, by_channel = blocks(width, chunk), _key_heads(site, site["mixed"][1]), "gates" in site
    # [i, j]: from what the matrix before the chunk lacks of row j to correction i; from correction j to output i.
    site.reserve("inverses", (batch, chunks, heads, chunk, chunk), dtype)
    site.reserve("scores", (batch, chunks, heads, chunk, chunk), dtype)
    # Keys and queries of length 1, and each row's decay from the chunk's start and to its end. Where channels decay
    # apart, those are applied beforehand, which makes the keys two, and only the whole chunk's decay is left.
    site.reserve("units", (batch, chunks, 3 * heads if by_channel else 2 * key_heads, chunk, _padded(key_size)), dtype)
    site.reserve("scales", (batch, chunks, heads, _padded(key_size) if by_channel else 2 * chunk), "float32")
    shared = _geometry(site, key_heads) | {"dtype": dtype, "chunk": chunk, "stride": site["projected"][1]}
    scalars = site.integers("layer", "first_lane") | {"chunks": chunks}
    solved_heads = 1 if by_channel or key_heads * chunks * batch < _SOLVE_BLOCKS else heads // key_heads
    site.launch(
        "delta_solve",
        [heads // solved_heads, chunks, batch],
        shared,
        warps=_SOLVE_WARPS * (1 + by_channel),
        early=["lanes"],
        scalars=scalars | {"solved_heads": solved_heads},
        stretch=_STRETCH_ROWS,
    )
    site.reserve("plain", (batch, chunks * chunk, heads * value_size), dtype)  # outputs before their norm
    _scan(site, shared, scalars)
    site.launch(
        "delta_gate",
        [heads, blocks(width, _GATE_ROWS), batch],
        shared,
        early=["lanes"],
        scalars=scalars,
        attributes=["gate", "eps"],
        tile_rows=_GATE_ROWS,
    )


def _scan(site: Site, shared: Constants, scalars: dict[str, int]) -> None:
    _, heads, value_size, key_size = site["state"]
    batch, dtype = int(site.op.attributes["batch"]), site.buffers["mixed"].dtype
    block = min(_SCAN_VALUES[dtype], _padded(value_size))
    launch = partial(site.launch, early=["lanes"], scalars=scalars)
    grid = [heads * blocks(value_size, block), batch]
    if (site.target, dtype, value_size, key_size) == ("sm_90", "bfloat16", 128, 128) and "gates" not in site:
        registers = _SM90_SCAN_REGISTERS
        launch(
            "delta_scan_sm90", grid, shared, registers=registers, thread_registers=registers, buffers=_SM90_SCAN_BUFFERS
        )
    else:
        stages = 1 if dtype == "float32" else SHARED_KIB[site.target] // _SCAN_STAGE_KIB
        launch("delta_scan", grid, shared, warps=_SCAN_WARPS, stages=stages, block=block)


@lowers(ops.commit_deltas)
def commit_deltas(site: Site) -> None:
    layers, heads, value_size, _ = site["state"]
    _, capacity, columns = site["records"]
    site.launch(
        "commit_deltas",
        [heads * blocks(value_size, _COMMIT_VALUES), layers, site["spans"][0]],
        _geometry(site, int(site.op.attributes["key_heads"])),
        warps=_COMMIT_WARPS,
        scalars={"capacity": capacity},
        attributes=["checkpoints"],
        block=_COMMIT_VALUES,
        commit_warps=_COMMIT_WARPS,
        width=min(MAX_WIDTH, power_of_two(capacity)),
        columns=columns,
    )


def _padded(size: int) -> int:
    return max(16, power_of_two(size))


def _key_heads(site: Site, channels: int) -> int:
    return ops.count_key_heads(channels, site["state"])


def _geometry(site: Site, key_heads: int) -> Constants:
    """For `delta.j2`."""
    _, heads, value_size, key_size = site["state"]
    return {
        "key_heads": key_heads,
        "heads": heads,
        "key_size": key_size,
        "value_size": value_size,
        "key_block": _padded(key_size),
        "value_block": _padded(value_size),
        "unit_eps": ops.UNIT_EPS,
        "floor": site.op.attributes.get("floor", 0.0),
    }
