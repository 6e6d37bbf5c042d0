"""A child process that compiles kernels with Triton, one for each message."""

import contextlib
import importlib.util
import os
import re
import tempfile
import traceback
from pathlib import Path
from typing import Any

from recipec.system.children import parent_channel


def load_kernel(text: str, symbol: str, path: Path) -> Any:
    """Triton reads a kernel's source back from its file, so it needs one."""
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("recipec_kernel", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, symbol)


def _compile(job: dict[str, Any], path: Path) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas
    from triton.experimental.gluon._runtime import GluonASTSource

    signature = dict(job["signature"])
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    os.environ["DISABLE_MMA_V3"] = os.environ["DISABLE_MMA_V5"] = "0" if job["wgmma"] else "1"
    kernel = load_kernel(job["text"], job["symbol"], path)
    made = triton.compile(
        (GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(kernel, signature, {}, aligned),
        target=GPUTarget("cuda", job["capability"], 32),
        options={
            "num_warps": job["warps"],
            "num_stages": job["stages"],
            "enable_fp_fusion": job["contract"],
            "maxnreg": job["registers"],
        },
    )
    if made.metadata.global_scratch_size or made.metadata.profile_scratch_size:
        raise NotImplementedError("the kernel needs Triton's own scratch memory, for which the loader passes null")
    # Triton appends parameters of its own, and how many depends on its release.
    declaration = made.asm["ptx"].partition(".entry")[2].partition(")")[0]
    return {
        "cubin": made.asm["cubin"],
        "threads": 32 * made.metadata.num_warps,
        "shared_bytes": made.metadata.shared,
        "hidden_parameters": len(re.findall(r"\.param\b", declaration)) - len(signature),
        "cuda_major": int(get_ptxas(job["capability"]).version.partition(".")[0]),
    }


def main() -> None:
    channel = parent_channel()
    for name in [name for name in os.environ if name.startswith("TRITON_")]:  # they would change the cubins
        del os.environ[name]
    with contextlib.suppress(EOFError), tempfile.TemporaryDirectory(prefix="recipec-") as folder:
        # Line info would put this folder's path into the cubin.
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1")
        for number, job in enumerate(channel):
            try:
                channel.send(_compile(job, Path(folder, f"kernel_{number}.py")))
            except Exception:
                channel.send({"error": traceback.format_exc()})


if __name__ == "__main__":
    main()
    os._exit(0)  # or Triton would report as leaks the objects that Gluon still holds
