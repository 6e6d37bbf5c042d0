"""Lowerings of the row-by-row ops. A row's kernel is the same at every batch and width, and so are its bits."""

import math

from recipec.codegen.kernel import power_of_two
from recipec.codegen.site import Site, blocks, lowers
from recipec.ops import layers, rows

_COLUMN_BLOCK = 1024
_FILL_BLOCK = 4096


@lowers(layers.embed, layers.add, layers.swiglu, rows.gather_rows)
def elementwise(site: Site) -> None:
    capacity, columns = site["out"]
    grid = [capacity, blocks(columns, _COLUMN_BLOCK)]
    site.launch("elementwise", grid, operation=site.op.name, columns=columns, block=_COLUMN_BLOCK)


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
