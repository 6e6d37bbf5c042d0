"""Has one matmul write its result in the order in which the next reads it, which saves that one its `order_inputs`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.codegen.tuning import tiles
from recipec.ops.matmul import fused
from recipec.schema.buffers import Buffer
from recipec.schema.layouts import LAYOUTS
from recipec.schema.program import Op

# These find their columns by the weight's rows alone, so they follow any order of those.
_BY_WEIGHT_ROWS = {fused.finish_norm, fused.add_bias, fused.swiglu, fused.geglu, fused.apply_gelu}


def order_ahead(ops: Sequence[Op], buffers: Mapping[str, Buffer], targets: Sequence[str]) -> list[Op]:
    """All targets share the ops, so it takes a reader that has the loop of `warpgroups.j2` on each."""
    changed, users = list(ops), defaultdict[str, list[int]](list)
    for index, op in enumerate(ops):
        for name in op.buffers.values():
            users[name].append(index)
    for name, indices in users.items():
        if len(indices) != 2 or buffers[name].kind != "scratch":
            continue
        writer, reader = (changed[index] for index in indices)
        if _may_reorder(writer, name) and (run := _wanted_run(reader, name, buffers, targets)):
            for index, attribute in zip(indices, ("out_run", "x_run"), strict=True):
                changed[index] = replace(changed[index], attributes=changed[index].attributes | {attribute: run})
    return changed


def _may_reorder(op: Op, name: str) -> bool:
    if op.name != "linear" or op.writes != {"out": name} or op.attributes.keys() & {"first_column", "sections"}:
        return False
    return {own.function for own in fused.asked_for(op.buffers | op.attributes)} <= _BY_WEIGHT_ROWS


def _wanted_run(op: Op, name: str, buffers: Mapping[str, Buffer], targets: Sequence[str]) -> int:
    """It is 0 for an op that takes this buffer as it is, or orders it in another way."""
    if op.name != "linear" or op.reads["x"] != name or not targets:
        return 0
    shape = matmul_of(op, {parameter: buffers[own] for parameter, own in op.buffers.items()})
    if shape.integer or shape.in_fp8:
        return 0
    tall = (shape.by_warpgroups(tiles.matmul_tile(target, buffers[name].dtype, shape), target) for target in targets)
    return LAYOUTS[shape.layout].run * all(tall)
