"""A matmul as its kernel sees it, and the tiles that it can have: those that fit a GPU and keep a row's bits."""

from dataclasses import dataclass

from recipec.codegen.kernel import power_of_two
from recipec.schema.layouts import LAYOUTS, Layout
from recipec.schema.targets import SHARED_KIB

LINE_BYTES = 128  # of the L2 cache

SCALED_DEPTH = 128  # of a step whose sum takes one float scale; a step over any quantized weight is a multiple
TALL_ROWS = 64  # a tile of `multiply.j2` with fewer is short

RING_MARGIN = 2 << 10  # of shared memory beside the ring of `warpgroups.j2`: its alignment, barriers and table of rows
EPILOGUE_BYTES = 3 << 10  # of shared memory, about what a pipelined block takes beside its stages
_MMA_DEPTH = 16
# The most outputs and the fewest inputs of a weight that is sliced: a wave of narrow blocks on an H100.
_NARROW_PLAIN = (528, 2048)
_NARROW_QUANTIZED = (8448, 1024)
# One with no more outputs than inputs is also sliced up to this size: it is read sooner than a warp walks all of K.
_BRIEF_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class MatmulTile:
    rows: int
    columns: int
    depth: int
    warps: int  # that multiply; a pipelined block has idle ones up to a power of two, as its tensors have columns
    stages: int
    prefetch: int = 0  # with x on the left: bytes of each weight row pulled into L2 while the launch before still runs
    spread: int = 0  # 1: its blocks are held to an even share of each multiprocessor


@dataclass(frozen=True)
class Matmul:
    """What a matmul's tile is chosen by."""

    rows: int
    outputs: int  # of one expert, if there are any
    inputs: int
    layout: Layout = "plain"
    experts: int = 0
    picks: int = 1  # experts to a row
    grouped: bool = False  # its pairs come sorted by expert
    aligned: bool = True  # its activations are bfloat16, and `cp.async` can copy the rows of all that it reads
    whole_rows: bool = True  # it reads all of each row of x, and no padding
    in_fp8: bool = False  # its inputs are rounded to E4M3
    routes: bool = False  # its blocks choose their experts, so they can copy no weight before the PDL wait

    @property
    def quantized(self) -> bool:
        return LAYOUTS[self.layout].quantized

    @property
    def integer(self) -> bool:
        return LAYOUTS[self.layout].integer

    @property
    def float_scales(self) -> bool:
        return LAYOUTS[self.layout].float_scales

    @property
    def partial_sums(self) -> int:
        """That scales multiply, and that a tall tile holds in registers at once."""
        return min(2, LAYOUTS[self.layout].block_groups) if self.integer else self.float_scales

    @property
    def key(self) -> str:
        """Names it in the table of measured tiles."""
        size = f"{power_of_two(self.rows)}x{self.outputs}x{self.inputs}"
        experts = f" {self.picks}/{self.experts}{' grouped' * self.grouped}" if self.experts else ""
        kind = f" {self.layout}" * self.quantized
        return size + kind + " aligned" * self.pipelined + " in fp8" * self.in_fp8 + experts

    @property
    def slices(self) -> int:
        """Parts of K that are summed apart, so that a narrow matmul has work for enough warps.

        They decide how a sum is rounded, so they follow from the weight alone.
        """
        most_outputs, fewest_inputs = _NARROW_QUANTIZED if self.quantized else _NARROW_PLAIN
        brief = self.outputs <= self.inputs and self.outputs * self.inputs <= _BRIEF_ELEMENTS
        if self.experts or self.in_fp8 or (self.outputs > most_outputs and not brief) or self.inputs < fewest_inputs:
            return 1
        unit = SCALED_DEPTH if self.quantized or self.outputs > most_outputs else _MMA_DEPTH
        return next((count for count in (4, 2) if self.inputs % (count * unit) == 0), 1)

    @property
    def weight_left(self) -> bool:
        """Whether its loop is that of `multiply.j2`."""
        return self.quantized or self.experts > 0 or self.slices > 1 or (self.aligned and self.rows <= 32)

    @property
    def pipelined(self) -> bool:
        """Whether its short tiles take the loop of `pipeline.j2`."""
        return self.aligned and self.weight_left

    def pipelines(self, tile: MatmulTile) -> bool:
        return self.pipelined and tile.rows < TALL_ROWS

    def has_warpgroup_loop(self, target: str) -> bool:
        """Whether its tall tiles can take the loop of `warpgroups.j2`."""
        regular = self.aligned and self.whole_rows and self.inputs % SCALED_DEPTH == 0
        return target == "sm_90" and self.quantized and regular and not self.experts

    def by_warpgroups(self, tile: MatmulTile, target: str) -> bool:
        return self.has_warpgroup_loop(target) and tile.rows >= TALL_ROWS and tile.columns == 16 * tile.warps

    def ring_bytes(self, tile: MatmulTile) -> int:
        """Of `warpgroups.j2`, which holds weights for half as many steps as x."""
        weight = tile.columns * (self.code_bytes(tile.depth) + self.scale_bytes(tile.depth))
        return tile.stages * tile.rows * tile.depth * (1 if self.in_fp8 else 2) + -(-tile.stages // 2) * weight

    def code_bytes(self, columns: int) -> int:
        """Of so many columns of one of the weight's rows."""
        return columns // LAYOUTS[self.layout].item_columns if self.quantized else 2 * columns

    def scale_bytes(self, columns: int) -> int:
        layout = LAYOUTS[self.layout]
        words = layout.block_words if self.integer else max(1, SCALED_DEPTH // layout.scale_columns // 4)
        return columns // SCALED_DEPTH * 4 * words * self.quantized

    def x_bytes(self, tile: MatmulTile) -> int:
        """Of one slice in a pipelined stage. Every thread copies 16, if only zeros."""
        copied = 16 * 32 * tile.warps // self.slices
        return -(-2 * tile.rows * tile.depth // copied) * copied

    def fragments(self) -> int:
        """Runs of 16 of the weight's rows within one slice, of all the experts that its rows may choose."""
        return -(-self.outputs // 16) * self.slices * max(1, min(self.experts, self.rows * self.picks))

    def allows_wgmma(self, tile: MatmulTile) -> bool:
        """A short tile's order over K is written for mma.sync."""
        return not self.weight_left or tile.rows >= TALL_ROWS

    def stage_bytes(self, tile: MatmulTile) -> int:
        """Gives the shared memory that one stage takes, in bfloat16."""
        if self.pipelines(tile):
            weight = tile.columns * (self.code_bytes(tile.depth) + self.scale_bytes(tile.depth))
            return self.slices * (-(-weight // LINE_BYTES) * LINE_BYTES + self.x_bytes(tile))
        x_bytes = tile.rows * (1 if self.in_fp8 else 2)
        return int(tile.depth * (x_bytes + tile.columns * LAYOUTS[self.layout].bits / 8))

    def fits(self, tile: MatmulTile, target: str) -> bool:
        """A kernel holds every stage with wgmma, and one fewer without."""
        if self.by_warpgroups(tile, target):
            return tile.stages > 1 and self.ring_bytes(tile) + RING_MARGIN <= SHARED_KIB[target] * 1024
        if self.pipelines(tile):
            # To change a layout, Triton passes the tile's float32 sums through shared memory, or four for each thread.
            passed = 4 * max(tile.rows * power_of_two(tile.columns), 4 * 32 * power_of_two(tile.warps))
            epilogue = EPILOGUE_BYTES + max(EPILOGUE_BYTES, passed)
            return tile.stages * self.stage_bytes(tile) + epilogue <= SHARED_KIB[target] * 1024
        return (tile.stages - (tile.rows < TALL_ROWS)) * self.stage_bytes(tile) <= SHARED_KIB[target] * 1024

    def suits(self, tile: MatmulTile) -> bool:
        """Whether the tile keeps the order over K."""
        if not self.weight_left:
            return True
        if self.in_fp8 and tile.rows < TALL_ROWS:  # wgmma and mma.sync round such sums differently
            return False
        if self.pipelines(tile):
            warp_columns = tile.columns * self.slices / tile.warps
            return tile.depth % SCALED_DEPTH == 0 and tile.stages > 1 and 16 <= warp_columns <= tile.columns
        if self.integer and self.inputs % tile.depth:  # its loop masks no codes
            return False
        if self.float_scales or (self.quantized and tile.rows >= TALL_ROWS):
            deep_enough = tile.depth == SCALED_DEPTH
        else:
            deep_enough = not self.quantized or tile.depth % SCALED_DEPTH == 0
        if not deep_enough or (self.quantized and self.slices > 1 and self.inputs // self.slices % tile.depth):
            return False
        return tile.rows < TALL_ROWS or not self.quantized or (tile.columns >= 64 and tile.warps in (4, 8))
