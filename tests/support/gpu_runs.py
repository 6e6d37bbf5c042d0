"""A pytest plugin for the GPU tier: it shares compilers' work, and fails unless every kernel has been loaded."""

from unittest import mock

import pytest

from recipec.codegen import kernel
from recipec.runtime.devices import local_target
from tests.support import ROOT
from tests.support.compilers import warm_compilers

_SM_90_ALONE = {"attend_prompt", "describe_inputs", "rescale_codes"}
_loaded = set()


@pytest.fixture(scope="session", autouse=True)
def _gpu_tier(request, tmp_path_factory):
    if request.config.getoption("tier") != "gpu":
        yield
        return
    from recipec.runtime.devices.capture import Capturer

    capture = Capturer.capture

    def recording(self, launches, addresses):
        _loaded.update(launch.kernel.partition("-")[0] for launch in launches)
        return capture(self, launches, addresses)

    with warm_compilers(tmp_path_factory), mock.patch.object(Capturer, "capture", recording):
        yield


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _loaded.update(getattr(node, "workeroutput", {}).get("kernels", ()))


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["kernels"] = sorted(_loaded)
    elif config.getoption("tier") == "gpu" and not config.option.collectonly:
        kernels = {path.stem for path in ROOT.glob("codegen/kernels/*/*.j2")} - set(kernel._MACRO_FILES.values())
        kernels -= set() if local_target() == "sm_90" else _SM_90_ALONE
        if missing := kernels - _loaded - {"ChainSpeculativeSampling"}:  # FlashInfer's, which is optional
            print(f"\nThe GPU tier never loaded these kernels: {', '.join(sorted(missing))}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
