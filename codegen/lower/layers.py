"""Lowerings of the row-by-row ops. A row's kernel is the same at every batch and width, and so are its bits."""

import math

from recipec.codegen.kernel import power_of_two
from recipec.codegen.site import Site, blocks, lowers
from recipec.ops import layers, rows, state

_COLUMN_BLOCK = 1024
_FILL_BLOCK = 4096
_COPY_BLOCK = 4096


@lowers(layers.embed, layers.add, layers.swiglu, rows.gather_rows, state.keep_rows, state.recall_rows)
def elementwise(site: Site) -> None:
    capacity, columns = site["out" if "out" in site.buffers else "x"]
    site.launch(
        "elementwise",
        [capacity, blocks(columns, _COLUMN_BLOCK)],
        operation=site.op.name,
        columns=columns,
        block=_COLUMN_BLOCK,
        state_stride=site.stride("state") if "state" in site.buffers else None,
    )


@lowers(state.copy_block)
def copy_block(site: Site) -> None:
    size = math.prod(site["state"])
    site.launch(
        "copy_block",
        [blocks(size, _COPY_BLOCK)],
        early=["orders"],
        size=size,
        block=_COPY_BLOCK,
        stride=site.stride("state"),
        source=site.op.attributes["source"],
        target=site.op.attributes["target"],
    )


@lowers(layers.rms_norm)
def rms_norm(site: Site) -> None:
    capacity, columns = site["out"]
    block = power_of_two(columns)
    warps = min(16, max(1, block // 512))
    site.launch("rms_norm", [capacity], warps=warps, columns=columns, block=block, eps=site.op.attributes["eps"])


@lowers(layers.fill)
def fill(site: Site) -> None:
    size, attributes = math.prod(site["out"]), site.op.attributes
    site.launch(
        "fill",
        [blocks(size, _FILL_BLOCK)],
        contract=False,
        scalars={"size": size, "seed": int(attributes["seed"])},
        block=_FILL_BLOCK,
        first_multiplier=layers.FILL_MULTIPLIERS[0],
        second_multiplier=layers.FILL_MULTIPLIERS[1],
        step=layers.fill_step(float(attributes["deviation"])),
        mean=attributes["mean"],
    )
