"""The search, and what compile makes of its results. Without a GPU, the GPU's clock is scripted."""

import itertools
import json
from dataclasses import astuple, replace

import pytest

import recipec
from recipec.codegen.build import compile_all
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import Matmul
from recipec.codegen.tuning.tuned_tiles import read_tiles, save_tiles
from recipec.compiler.emit.fingerprint import fingerprint
from recipec.compiler.passes.programs import finish
from recipec.compiler.recipe.sources import shipped_recipes
from recipec.runtime.bundle import Bundle
from recipec.runtime.devices import local_target
from recipec.runtime.devices.cpu import CpuDevice
from recipec.runtime.messages import Sampling
from recipec.schema.manifest import CudaTarget
from recipec.schema.targets import SHARED_KIB
from recipec.tools.tune import layers
from recipec.tools.tune.session import tune_recipe
from tests.support import commands
from tests.support.checkpoints import TINY_CONFIG, write_recipe
from tests.support.engines import emitted_logits, started
from tests.support.front_end import resolved
from tests.support.listings import write_headers

TARGET = "sm_89"
CONFIG = TINY_CONFIG | {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
SHAPES = {"widths": [1, 4], "capacities": {"concurrency": 1, "prefill": [64]}}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPEC_TILES", str(tmp_path / "tiles"))
    tiles.measured_tiles.cache_clear()
    yield tmp_path / "tiles" / f"{TARGET}.json"
    tiles.measured_tiles.cache_clear()


@pytest.fixture
def scripted(monkeypatch):
    """Kernels are rendered and not compiled. More stages are faster, but 9 do not fit."""
    kernels = {}

    def compile_all(jobs, on_kernel):
        kernels.update({source.name: source for _, source in jobs})
        return [{"shared_bytes": 2**20 * (source.symbol == "linear" and source.stages == 9)} for _, source in jobs]

    class Device(CpuDevice):
        def __init__(self):
            super().__init__()
            self.has_run = set()

        def load(self, program, in_phases=False):
            super().load(program)
            self.stages = sum(kernels[launch.kernel].stages for launch in program.launches[TARGET])

        def launch(self, program, frame):
            if program not in self.has_run:
                self.has_run.add(program)
                super().launch(program, frame)

        def wait(self, frame):
            return 1e-3 - self.stages * 1e-6

    def candidates(matmul, target):
        return [replace(tiles.matmul_tile(target, "bfloat16", matmul), stages=stages) for stages in (2, 8, 9)]

    monkeypatch.setattr(layers, "compile_all", compile_all)
    monkeypatch.setattr(layers, "build_kernels", lambda sources, _: ({TARGET: CudaTarget(13, {})}, {}))
    monkeypatch.setattr(layers, "candidates", candidates)
    monkeypatch.setattr(layers, "_PREFETCHES", ())
    return lambda cuda, read: Device()


def test_the_fastest_tile_that_fits_is_kept_and_later_compiles_use_it(tmp_path, table, scripted):
    model = write_headers(tmp_path / "model", CONFIG, block_fp8=True)
    recipe = write_recipe(tmp_path / "tiny.yaml", model=model, parallel={"tensor": 2}, **SHAPES)
    table.parent.mkdir()
    table.write_text('{"16x8x8": [16, 16, 16, 2, 3, 0]}')
    before = fingerprint(resolved(recipe, (TARGET,)))

    measured = list(tune_recipe(str(recipe), [], [], TARGET, scripted))
    saved = json.loads(table.read_text())
    assert saved.pop("16x8x8") and len(saved) == len(measured) and {tile[4] for tile in saved.values()} == {8}
    one_ranks = {"1x512x256 fp8 aligned", "4x512x256 fp8 aligned", "64x256x128 fp8 aligned", "4x150x256 aligned"}
    assert one_ranks <= saved.keys()

    tiles.measured_tiles.cache_clear()
    assert tiles.matmul_tile(TARGET, "bfloat16", Matmul(3, 512, 256, "fp8")).stages == 8
    assert fingerprint(resolved(recipe, (TARGET,))) != before


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if "flash-random" in name])
def test_large_families_can_be_cut_to_a_few_layers(name):
    found = resolved(name, (TARGET,))
    graph = layers.Layers(found.spec, layers.cut_model(found.models[0]), 4, TARGET, None)
    assert graph.storage.sizes["weights"] < 40 * 2**30
    assert all(list(layers.candidates(matmul, TARGET)) for matmul in graph.matmuls.values() if matmul.experts)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_attention_compiles_over_a_ring_that_is_longer_than_the_context(monkeypatch, fused):
    pytest.importorskip("triton")
    monkeypatch.setattr(layers, "fuse_attention", layers.fuse_attention if fused else lambda graph: None)
    found, sources = resolved("gemma-4-26b-a4b-random", ("sm_90",)), {"sm_90": {}}
    finish("layers", layers.Layers(found.spec, layers.cut_model(found.models[0]), 1, "sm_90", None).graph, sources)
    over_rings = [own for own in sources["sm_90"].values() if "att" in own.symbol and "layer" in dict(own.signature)]
    [made] = compile_all([("sm_90", own) for own in over_rings], lambda done, total: None)
    assert made["cubin"]


@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_default_tile_can_be_saved_and_read(target):
    sizes = itertools.product((1, 8, 16, 32, 512), range(2048, 40_000, 1024), ("plain", "mxfp8", "nvfp4/interleaved"))
    matmuls = [Matmul(rows, outputs, 5120, layout) for rows, outputs, layout in sizes]
    defaults = {own.key: list(astuple(tiles.matmul_tile(target, "bfloat16", own))) for own in matmuls}
    save_tiles(target, defaults)
    assert read_tiles(target) == defaults


@pytest.mark.parametrize("text", ["{", "[]", '{"16x8x8": [16, 24, 16, 2, 3, 0]}'])
def test_a_damaged_table_is_named(table, text):
    table.parent.mkdir()
    table.write_text(text)
    with pytest.raises(recipec.RecipecError, match=f"{table} is not a table of tiles"):
        recipec.compile("llama-1b-random", table.parent / "bundle", targets=[TARGET], progress=False)


@pytest.mark.skipif(local_target() != "cpu", reason="there is a GPU")
def test_it_needs_a_gpu():
    assert "GPU" in commands.recipec("tune", "smollm2", status=1).stderr


@pytest.mark.gpu
def test_tuned_tiles_give_the_same_bits(tmp_path, table):
    recipe = write_recipe(tmp_path / "tiny.yaml", model={"weights": "random", "config": CONFIG}, **SHAPES)

    def logits(name):
        commands.recipec("compile", recipe, "-o", tmp_path / name)
        with started(bundle := Bundle.open(tmp_path / name)) as engine:
            return emitted_logits(engine, bundle, [([5, 6, 7, 5, 6], Sampling(8, temperature=0))])[1][0].tobytes()

    before = logits("before")
    assert "4x1024x256 aligned" in commands.recipec("tune", recipe, "--rows", 4).stdout
    assert "4x1024x256 aligned" in json.loads(table.with_stem(local_target()).read_text())
    assert logits("after") == before
