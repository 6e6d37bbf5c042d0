import os
import signal
from pathlib import Path

import pytest

from recipec.compiler.driver import compile_recipe
from recipec.runtime.devices import local_target

# Triton reads this when it is imported. Kernels are compiled in child processes, which do not inherit it.
os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

RECIPES = Path(__file__).parent.parent / "recipes"
EMULATED = os.environ.get("RECIPEC_TEST_EMULATE")  # a target, such as sm_90: see kernels/emulation.py


def pytest_runtest_setup(item):
    emulated = EMULATED and "backend" in item.fixturenames
    if item.get_closest_marker("gpu") and local_target() == "cpu" and not emulated:
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def smollm2_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2") / "bundle"
    return compile_recipe(RECIPES / "smollm2.yaml", folder, targets=["cpu"], progress=False).path
