"""Compiling for GPUs on a machine that need not have one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from recipec.compiler.driver import compile_recipe
from recipec.runtime import devices
from recipec.runtime.bundle import Bundle
from recipec.runtime.engine import Engine
from recipec.runtime.messages import Options
from recipec.runtime.validate import validate_bundle
from recipec.schema.arena_check import live_peak
from recipec.schema.errors import DeviceError
from tests.checkpoints import tiny_checkpoint, write_recipe
from tests.conftest import RECIPES

pytest.importorskip("triton", reason="Triton installs on Linux only")

SMALL_CATALOG = {"widths": [1, 2], "capacities": {"concurrency": 1, "prefill": [64]}}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b") / "bundle"
    return Bundle.open(compile_recipe(RECIPES / "llama-8b-random.yaml", folder, targets=["sm_90"], progress=False).path)


def test_the_8b_shape_compiles_and_is_sound(full_size):
    assert validate_bundle(full_size.folder) == []
    [(target, cuda)] = full_size.manifest.cuda.items()
    assert all(full_size.read(kernel.cubin).startswith(b"\x7fELF") for kernel in cuda.kernels.values())
    launches = full_size.program(
        next(entry for entry in full_size.manifest.catalog if entry.name == "decode-b1")
    ).launches[target]
    assert len(launches) <= 7 * 32 + 14
    assert sum(launch.dependent for launch in launches) >= len(launches) - 3


def test_scratch_is_within_a_tenth_of_what_is_ever_alive(full_size):
    peak = max(live_peak(full_size.program(entry)) for entry in full_size.manifest.catalog)
    assert peak <= full_size.manifest.arenas["scratch"] <= 1.1 * peak


def test_a_bundle_for_another_gpu_is_refused(full_size, monkeypatch):
    monkeypatch.setattr(devices, "_gpu_target", lambda: "sm_89")
    with pytest.raises(DeviceError, match=f"compiled for {full_size.manifest.targets[0]}.*is sm_89.*--target sm_89"):
        Engine(full_size, Options())


def test_a_draft_model_compiles_for_a_card_with_little_shared_memory(tmp_path):
    target, drafter = (
        yaml.safe_load((RECIPES / f"llama-{size}-random.yaml").read_text())["model"] for size in ("8b", "1b")
    )
    target["config"] |= {"model_type": "qwen3", "num_hidden_layers": 2}
    recipe = write_recipe(
        tmp_path / "pair.yaml", model=target, drafter=drafter | {"kind": "draft_model"}, **SMALL_CATALOG
    )
    compiled = compile_recipe(recipe, tmp_path / "bundle", targets=["sm_86"], mtp_only=True, progress=False)
    assert validate_bundle(compiled.path) == []
    bundle = Bundle.open(compiled.path)
    programs = map(bundle.program, bundle.manifest.catalog)
    assert not any(launch.dependent for program in programs for launch in program.launches["sm_86"])


def test_two_checkouts_with_cold_caches_give_the_same_bytes(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "model", "qwen3", tokenizer=True)
    bundles = []
    for seed, checkout in enumerate((tmp_path / "one", tmp_path / "another" / "deeper")):
        shutil.copytree(
            Path(RECIPES.parent, "recipec"), checkout / "recipec", ignore=shutil.ignore_patterns("__pycache__")
        )
        shutil.copytree(checkpoint, checkout / "model")
        write_recipe(checkout / "tiny.yaml", model={"checkpoint": checkout / "model"}, **SMALL_CATALOG)
        environment = os.environ | {"RECIPEC_CACHE": str(checkout / "cache"), "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-m", "recipec", "compile", "tiny.yaml", "--target", "sm_90", "--mtp-only"]
        subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)
        folder = checkout / "bundles" / "tiny"
        bundles.append({path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()})
    assert bundles[0] == bundles[1]
    assert any(path.suffix == ".cubin" for path in bundles[0])
    assert not any(str(tmp_path).encode() in data or b"/tmp/" in data for data in bundles[0].values())
