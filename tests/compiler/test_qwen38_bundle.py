"""Qwen3.8-Flash at its real geometry, compiled for a GPU. One prefill bucket and one wide round keep that short."""

import pytest
import yaml

from recipec.compiler.driver import compile_recipe
from recipec.runtime.bundle import Bundle
from recipec.runtime.validate import validate_bundle
from recipec.schema.manifest import Entry
from tests.checkpoints import write_recipe
from tests.conftest import RECIPES

pytest.importorskip("triton", reason="Triton installs on Linux only")

MIB = 2**20


def compiled(folder, target, **changes):
    recipe = yaml.safe_load((RECIPES / "qwen3.8-flash-random.yaml").read_text())
    recipe |= {"widths": [1, 6], "capacities": {"concurrency": 1, "prefill": [256]}} | changes
    path = write_recipe(folder / "recipe.yaml", **recipe)
    return Bundle.open(compile_recipe(path, folder / "bundle", targets=[target], mtp_only=True, progress=False).path)


def test_it_compiles_within_shared_memory_and_overlaps_its_launches(tmp_path):
    bundle = compiled(tmp_path, "sm_90")
    assert validate_bundle(bundle.folder) == []
    assert bundle.manifest.arenas["weights"] / 2**30 == pytest.approx(98.2, abs=0.05)
    launches = bundle.program(Entry("speculative", 1, 6, speculation=True)).launches["sm_90"]
    assert len(launches) <= 21 * 48
    assert sum(not launch.dependent for launch in launches) <= 7


@pytest.mark.parametrize(("commit", "copies"), [("compact", 0), ("checkpoints", 8)])
def test_a_request_has_one_copy_of_its_matrices_at_any_width(tmp_path, commit, copies):
    bundle = compiled(tmp_path, "cpu", widths=[1, 8], recurrent_commit=commit)
    [matrices] = (buffer for buffer in bundle.manifest.buffers if buffer.name == "target.delta_matrices")
    assert (matrices.arena, matrices.size) == ("carried", 108 * MIB)
    widest = bundle.program(Entry("speculative", 1, 8, speculation=True))
    assert max(buffer.end for buffer in widest.buffers) // matrices.size == copies
