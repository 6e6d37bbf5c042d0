"""Tile shapes: measured ones from a table for each architecture, and otherwise a rule that fits its shared memory."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

from recipec.codegen.kernel import power_of_two
from recipec.schema.buffers import PAGE_TOKENS, DType
from recipec.schema.targets import SHARED_KIB

LINE_BYTES = 128  # of the L2 cache
TABLES = Path(__file__).with_name("tile_tables")

_MULTIPROCESSORS = 132  # of a large card


@dataclass(frozen=True)
class ProductTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    prefetch: int = 0  # bytes of each weight row that are pulled into L2 while the launch before still runs

    @property
    def shared_bytes(self) -> int:
        """An upper bound, in bfloat16."""
        return self.stages * (self.rows + self.columns) * self.depth * 2


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # (token, query head) pairs that share a key head
    warps: int
    stages: int


def table_key(rows: int, outputs: int, inputs: int) -> str:
    return f"{max(16, power_of_two(rows))}x{outputs}x{inputs}"


def product_tile(target: str, dtype: DType, rows: int, outputs: int, inputs: int) -> ProductTile:
    if dtype == "float32":  # for comparisons, not for speed: IEEE products do not use tensor cores
        return ProductTile(16 if rows <= 32 else 64, 64, 32, warps=4, stages=2)
    if measured := measured_tiles(target).get(table_key(rows, outputs, inputs)):
        return measured
    tile = _many_row_tile(rows, outputs) if rows > 64 else _few_row_tile(rows, outputs)
    tile = replace(tile, depth=min(tile.depth, max(16, power_of_two(inputs))))
    while tile.shared_bytes > SHARED_KIB[target] * 1024:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, depth=tile.depth // 2)
    return tile


def attention_tile(target: str, dtype: DType, head_size: int, striped: bool, width: int) -> AttentionTile:
    """Stages change when pages are fetched, and no arithmetic."""
    if dtype == "float32":
        return AttentionTile(16, warps=4, stages=1)
    page_bytes = 2 * PAGE_TOKENS * power_of_two(head_size) * 2  # of one head's keys and values
    stages = 3 if 5 * page_bytes <= SHARED_KIB[target] * 1024 else 2
    if not striped and width <= PAGE_TOKENS and stages == 3:
        stages = 7  # a short chunk has few blocks, each of which walks the whole context and waits on memory
    return AttentionTile(16 if striped else 64, warps=4, stages=stages)


def _few_row_tile(rows: int, outputs: int) -> ProductTile:
    """Bound by memory. A narrow product gets one wave of blocks, each too large to share its multiprocessor.

    Smaller ones would pile onto whichever multiprocessors the launch before them leaves first.
    """
    tile_rows = max(16, power_of_two(rows))
    if outputs > 64 * _MULTIPROCESSORS:
        columns, depth, stages = (64, 256, 3) if tile_rows == 16 else (128, 128, 4)
        return ProductTile(tile_rows, columns, depth, warps=4, stages=stages, prefetch=512)
    columns = max(16, power_of_two(-(-outputs // _MULTIPROCESSORS)))
    depth = 512 if tile_rows + columns <= 64 else 256
    return ProductTile(tile_rows, columns, depth, warps=2 if tile_rows * columns == 256 else 4, stages=5, prefetch=1024)


def _many_row_tile(rows: int, outputs: int) -> ProductTile:
    """Bound by arithmetic: the largest tile that still gives every multiprocessor a block."""
    for tile in (ProductTile(128, 256, 64, 8, 3), ProductTile(128, 128, 64, 8, 4), ProductTile(64, 128, 64, 4, 4)):
        if -(-rows // tile.rows) * -(-outputs // tile.columns) >= 0.9 * _MULTIPROCESSORS:
            return tile
    return ProductTile(64, 64, 128, warps=4, stages=4)


@functools.cache
def measured_tiles(target: str) -> dict[str, ProductTile]:
    """By `table_key`. The tuner changes this very dictionary to try a tile."""
    path = TABLES / f"{target}.json"
    return {
        key: ProductTile(*fields) for key, fields in (json.loads(path.read_text()) if path.exists() else {}).items()
    }
