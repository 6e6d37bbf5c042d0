"""Compiles kernels to cubins, in parallel and through a cache. It needs no GPU."""

import contextlib
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgpack

from recipec.codegen.build import nvcc
from recipec.codegen.build.toolchain import find_toolchain, library_licence
from recipec.codegen.kernel import KernelSource
from recipec.schema.errors import RecipecError
from recipec.schema.manifest import CudaTarget, Kernel
from recipec.schema.release import installed_version
from recipec.schema.targets import SHARED_KIB, capability
from recipec.system.children import Child, ending
from recipec.system.memos import Memo

_MAX_WORKERS = 32
_WORKER = Path(__file__).with_name("worker.py")
_SUFFIXES = {"triton": "py", "cuda": "cu"}
_COMPILERS = {"triton": "Triton", "cuda": "nvcc"}
_LICENCE_FILE = "kernels/flashinfer-licence.txt"
_EMPTY_KERNEL = KernelSource("empty", "import triton\n@triton.jit\ndef empty():\n    pass\n", (), 1, 1, contract=False)

Compiled = dict[str, Any]  # a compiler's reply


def build_kernels(
    sources: Mapping[str, Mapping[str, KernelSource]], on_kernel: Callable[[int, int], None]
) -> tuple[dict[str, CudaTarget], dict[str, bytes]]:
    """Takes sources by target and name. Returns the manifest's entries, and the files that they name."""
    jobs = [(target, source) for target, kernels in sources.items() for _, source in sorted(kernels.items())]
    kernels: dict[str, dict[str, Kernel]] = {target: {} for target in sources}
    cuda_major: dict[str, int] = {}
    files: dict[str, bytes] = {}
    for (target, source), made in zip(jobs, compile_all(jobs, on_kernel), strict=True):
        if made["shared_bytes"] > SHARED_KIB[target] * 1024:
            raise RecipecError(
                f"kernel {source.name} needs {made['shared_bytes']} bytes of shared memory, and {target} has "
                f"{SHARED_KIB[target]} KiB: this model's shapes are too large for that architecture"
            )
        kernel = kernels[target][source.name] = Kernel(
            symbol=made.get("symbol", source.symbol),  # C++ mangles it
            source=f"kernels/{target}/{source.name}.{_SUFFIXES[source.language]}",
            cubin=f"kernels/{target}/{source.name}.cubin",
            threads=made["threads"],
            shared_bytes=max(made["shared_bytes"], source.alone * SHARED_KIB[target] * 1024 // 2),
            parameters=len(source.signature),
            hidden_parameters=made["hidden_parameters"],
            spread=source.spread,
        )
        files |= {kernel.source: source.text.encode(), kernel.cubin: made["cubin"]}
        cuda_major[target] = max(cuda_major.get(target, 0), made["cuda_major"])
        if source.language == "cuda":
            files[_LICENCE_FILE] = library_licence()
    return {target: CudaTarget(cuda_major[target], kernels[target]) for target in sources}, files


def compile_all(jobs: Sequence[tuple[str, KernelSource]], on_kernel: Callable[[int, int], None]) -> list[Compiled]:
    if not jobs:
        return []
    requests = [_request(target, source) for target, source in jobs]
    tools = {language: _tools(language) for language in {source.language for _, source in jobs}}
    memos = [Memo("kernels", tools[request["language"]] + msgpack.packb(request)) for request in requests]
    made = {index: reply for index, memo in enumerate(memos) if (reply := memo.read())}
    missing = [index for index in range(len(jobs)) if index not in made]
    on_kernel(len(made), len(jobs))
    with _workers(min(len(missing), len(os.sched_getaffinity(0)), _MAX_WORKERS)) as (threads, exchange):

        def compile_job(index: int) -> Compiled:
            target, source = jobs[index]
            if source.language == "cuda":
                return nvcc.compile_cuda(source, target, find_toolchain())
            return exchange(requests[index])

        running = {threads.submit(compile_job, index): index for index in missing}
        for future in as_completed(running):
            index = running[future]
            made[index] = future.result()
            if error := made[index].get("error"):
                target, source = jobs[index]
                compiler = _COMPILERS[source.language]
                raise RecipecError(f"{compiler} could not compile kernel {source.name} for {target}:\n{error}")
            memos[index].write(made[index])
            on_kernel(len(made), len(jobs))
    return [_with_own_shared(made[index], source) for index, (_, source) in enumerate(jobs)]


def _with_own_shared(made: Compiled, source: KernelSource) -> Compiled:
    if not source.own_shared_bytes:
        return made
    before = max(0, made["shared_bytes"] - source.lent_shared_bytes)
    return made | {"shared_bytes": -(-before // 128) * 128 + source.own_shared_bytes}


def triton_cuda_major(target: str) -> int:
    """The CUDA release of the assembler that Triton chooses. Once this is cached, it takes no import of Triton."""
    [made] = compile_all([(target, _EMPTY_KERNEL)], lambda *_: None)
    return int(made["cuda_major"])


def _request(target: str, source: KernelSource) -> dict[str, Any]:
    fields = asdict(source) | {"capability": capability(target)}
    for name in ("spread", "alone", "own_shared_bytes", "lent_shared_bytes"):  # which change no cubin
        del fields[name]
    return fields


@contextlib.contextmanager
def _workers(count: int) -> Iterator[tuple[ThreadPoolExecutor, Callable[[dict[str, Any]], Compiled]]]:
    """Yields as many threads as Triton workers, and the function by which a thread has a worker compile a kernel."""
    idle: queue.LifoQueue[Child] = queue.LifoQueue()  # the last one used has imported Triton already

    def exchange(request: dict[str, Any]) -> Compiled:
        worker = idle.get()
        try:
            return dict(worker.channel.ask(request))
        except EOFError:
            return {"error": f"its process {ending(worker.wait())}"}
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(worker := Child("recipec.codegen.build.worker"))
            stack.callback(worker.close, grace_seconds=None)  # it has a folder to remove
        threads = ThreadPoolExecutor(max(count, 1))
        stack.callback(threads.shutdown, cancel_futures=True)
        yield threads, exchange


def _tools(language: str) -> bytes:
    """Returns what decides a cubin, besides its source and its target."""
    if language == "cuda":
        return repr(find_toolchain().versions).encode() + Path(nvcc.__file__).read_bytes()
    if not (version := installed_version("triton")):
        raise RecipecError("compiling for a GPU needs Triton, which installs on Linux only; use --target cpu")
    return version.encode() + _WORKER.read_bytes()
