"""Measures the products' tiles on this GPU and rewrites its tile table.

    python -m benchmarks.tune_tiles recipes/llama-8b-random.yaml --rows 8 32 4096

Each candidate is timed inside a graph of several whole layers, because neighbouring launches overlap and share the
L2 cache: a tile that wins alone often loses there.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from recipec.codegen import tiles
from recipec.codegen.build import build_kernels, compile_all
from recipec.codegen.lower.product import product_of
from recipec.codegen.tiles import Product, ProductTile
from recipec.compiler import fusion, programs
from recipec.compiler.graph import Graph
from recipec.compiler.models import open_model
from recipec.compiler.network import Network
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import open_recipe
from recipec.compiler.resolve import resolve
from recipec.compiler.rows import Lanes, Spans, pack_rows
from recipec.runtime.devices import local_target
from recipec.runtime.devices.cuda import CudaDevice
from recipec.schema import records
from recipec.schema.buffers import FRAMES, pages_for
from recipec.schema.manifest import Entry
from recipec.schema.program import Program
from recipec.schema.targets import SHARED_KIB

# Enough layers for two with attention in a hybrid model, and an n-gram table that is quick to fill.
CUT = {"num_hidden_layers": 8, "ngram_vocab_size_base": 1000}
CONTEXT = 512  # tokens before a round's rows
PREFETCHES = (0, 256, 512, 1024, 2048, 4096)
GAIN = 0.999  # a candidate must beat the best by this factor, or it is noise


def candidates(product: Product, target: str) -> Iterator[ProductTile]:
    """All of them give a row the bits that the default tile does."""
    default = tiles.product_tile(target, "bfloat16", product)
    for tile in _left_tiles(product, default) if product.weight_left else _plain_tiles(product.rows):
        if product.suits(tile) and product.fits(tile, target):
            yield tile


def _plain_tiles(rows: int) -> list[ProductTile]:
    if rows <= 64:
        shapes = itertools.product([max(16, rows)], [16, 32, 64, 128], [128, 256, 512], [2, 4], [3, 4, 5, 6])
        return [ProductTile(*shape, prefetch=1024) for shape in shapes if shape[1] * shape[2] >= 4096]
    shapes = itertools.product([64, 128, 256], [32, 64, 128, 256], [64, 128], [4, 8], [3, 4, 5])
    found = [ProductTile(*shape) for shape in shapes if shape[0] <= rows]
    found = [tile for tile in found if 512 <= tile.rows * tile.columns / tile.warps <= 4096]
    return [tile for tile in found if rows < 1024 or tile.rows * tile.columns >= 128 * 128]


def _left_tiles(product: Product, default: ProductTile) -> list[ProductTile]:
    if default.rows >= tiles.TALL_ROWS:
        heights = sorted({max(tiles.TALL_ROWS, default.rows // 2), default.rows, min(256, 2 * default.rows)})
        shapes = itertools.product(heights, [64, 128], [default.depth], [4, 8], [2, 3, 4])
        return [ProductTile(*shape) for shape in shapes if shape[0] * shape[1] / shape[3] <= 4096]
    shapes = itertools.product([default.rows], [16, 32, 64, 128], [128, 256, 512], [1, 2, 4, 8], [3, 4, 6])
    found = [ProductTile(*shape, prefetch=default.prefetch) for shape in shapes]
    # A warp takes 16 or 32 columns of one slice.
    found = [tile for tile in found if tile.columns * product.slices / tile.warps in (16, 32)]
    return [tile for tile in found if tile.depth <= product.inputs]


class Layers:
    """The first layers and the head of a recipe's model, over a fixed number of rows, with no commit."""

    def __init__(self, recipe: str, rows: int, target: str) -> None:
        self.rows, self.target = rows, target
        spec = resolve(open_recipe(recipe), (target,), Reporter(False), mtp_only=False).spec
        model = replace(spec.target, config=spec.target.config | CUT, random_weights=True, mtp=False)
        spec = replace(spec, target=model, drafter=None, drafter_kind="none", mtp=None, catalog=(Entry("fill"),))
        self.storage, graphs = programs.trace(spec)
        self.fill = graphs[Entry("fill")]
        self.width = rows if rows > 128 else min(rows, records.MAX_WIDTH)
        self.lanes = rows // self.width
        self.spans = self.storage.declare("spans", "state", "weights", "int32", (self.lanes, records.Span.SIZE))
        self.graph, network = Graph(self.storage, spec.dtype), Network(open_model(model))
        self.weights = network.model.weights
        packed = pack_rows(self.graph, Spans(self.spans, (Lanes(self.lanes, self.width, prompt=rows > 128),)), "inputs")
        x = network.body(self.graph, packed)
        if rows <= 128:
            network.head(self.graph, packed, x)
        fusion.fuse(self.graph)
        products = (
            product_of(op, {parameter: self.graph[name] for parameter, name in op.buffers.items()})
            for op in self.graph.ops
            if op.name in ("linear", "expert_linear")
        )
        self.products = {product.key: product for product in products}

    def tune(self) -> None:
        table = tiles.measured_tiles(self.target)
        for key, product in self.products.items():
            table[key] = tiles.product_tile(self.target, "bfloat16", product)
        self.improve({key: list(candidates(product, self.target)) for key, product in self.products.items()})
        if self.rows <= 64:
            self.improve({key: [replace(table[key], prefetch=size) for size in PREFETCHES] for key in self.products})

    def improve(self, choices: dict[str, list[ProductTile]]) -> None:
        """Changes one product's tile at a time, and keeps what is faster."""
        table = tiles.measured_tiles(self.target)
        sources: programs.Sources = {self.target: {}}
        fill = programs.finish("fill", self.fill, sources)
        before = dict(table)
        plans = [programs.finish("layers", self.graph, sources)]
        for row in itertools.zip_longest(*choices.values()):
            table |= {key: tile for key, tile in zip(choices, row, strict=True) if tile}
            plans.append(programs.finish("layers", self.graph, sources))
        table |= before
        jobs = [(self.target, source) for source in sources[self.target].values()]
        for (_, source), made in zip(jobs, compile_all(jobs, lambda done, total: None), strict=True):
            if made["shared_bytes"] > SHARED_KIB[self.target] * 1024:
                del sources[self.target][source.name]
        device = self.open_device(sources, fill, plans)

        def seconds(key: str, tile: ProductTile) -> float:
            table[key] = tile
            program = programs.finish("layers", self.graph, {self.target: {}})
            if any(launch.kernel not in sources[self.target] for launch in program.launches[self.target]):
                return float("inf")
            device.load(program)
            times = []
            for _ in range(9 if self.rows <= 512 else 4):
                device.launch(program.name, 0)
                device.launch(program.name, 1)  # timed behind another, as in serving
                times.append(device.wait(1))
            return statistics.median(times)

        for key, options in choices.items():
            timed = {tile: seconds(key, tile) for tile in [before[key], *options]}
            finalists = sorted(timed, key=timed.__getitem__)[:4]
            timed |= {tile: (timed[tile] + seconds(key, tile)) / 2 for tile in [*finalists, before[key]]}
            best = min(finalists, key=timed.__getitem__)
            table[key] = best if timed[best] < timed[before[key]] * GAIN else before[key]
            print(key, *(f"{astuple(tile)} {timed[tile] * 1e6:.0f} us;" for tile in [before[key], *finalists[:3]]))
        device.close()

    def open_device(self, sources: programs.Sources, fill: Program, plans: list[Program]) -> CudaDevice:
        cuda, files = build_kernels(sources, lambda done, total: None)
        device = CudaDevice(cuda[self.target], files.__getitem__)
        arenas = programs.arena_sizes(self.storage, plans)
        arenas["scratch"] *= 2  # a mix of tiles may need other workspace than any of these plans
        start = 0 if self.lanes == 1 and self.width > records.MAX_WIDTH else CONTEXT
        pages = pages_for(start + self.width)
        blocks = dict.fromkeys(arenas, 1) | {"pages": self.lanes * pages, "frames": FRAMES}
        blocks |= {"slots": self.lanes, "carried": self.lanes}
        device.allocate(arenas, blocks, list(self.storage.buffers.values()))
        for name, weight in self.weights.items():
            if weight.values:
                offset = self.storage.buffers[f"target.{name}"].offset
                device.write("weights", offset, np.array(weight.values, weight.dtype))
        for arena in arenas.keys() & {"pages", "carried"}:
            device.write(arena, 0, np.zeros(arenas[arena] * blocks[arena], np.uint8))
        spans = np.zeros(self.spans.shape, np.int32)
        for lane in range(self.lanes):
            spans[lane, :3] = lane, start, self.width
            text = np.random.default_rng(lane).integers(1000, size=start + self.width)
            for name, values in {records.TEXT: text, records.PAGE_TABLE: lane * pages + np.arange(pages)}.items():
                device.write(
                    "slots", lane * arenas["slots"] + self.storage.buffers[name].offset, values.astype(np.int32)
                )
        device.write("weights", self.spans.offset, spans)
        device.load(fill)
        device.launch(fill.name, 0)
        return device


def _order(key: str) -> tuple[str, list[int]]:
    size, _, kind = key.partition(" ")
    return kind, [int(number) for number in size.split("x")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 32, 64, 128, 512, 4096], help="powers of two")
    arguments = parser.parse_args()
    target = local_target()
    for recipe, rows in itertools.product(arguments.recipes, arguments.rows):
        Layers(recipe, rows, target).tune()
        entries = sorted(tiles.measured_tiles(target).items(), key=lambda entry: _order(entry[0]))
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(astuple(tile))}" for key, tile in entries)
        (tiles.TABLES / f"{target}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
