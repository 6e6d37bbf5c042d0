"""Other libraries' kernels on one op's shapes: cuBLAS, cuDNN, and Humming, which is vLLM's for quantized weights.

On the CPU, torch's own stand in. All are timed bare, while our launches also do what is fused into them. A round's
matmuls take turns on copies of a weight, and a prompt's kernels are sustained.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from benchmarks.engines import torch_device
from benchmarks.floors import device_seconds, sustained_seconds
from recipec.schema.layouts import LAYOUTS, Layout

WIDEST_HEAD = 256  # that cuDNN takes
_COLD_BYTES = 256 << 20  # of a weight's copies together, so that none is still in L2 at its next turn
_MOST_COPIES = 64
_HUMMING_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as vLLM asks for
_QUANTIZING_ERROR = 0.2  # relative; four bits give about half of it, and a misread weight gives more than 1

Product = Callable[[Tensor], Tensor]


class Weight(NamedTuple):
    outputs: int
    inputs: int
    layout: Layout


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def blas_products(shape: Weight) -> list[Product]:
    """With the weight in bfloat16, whatever its layout."""
    weights = [_random(shape.outputs, shape.inputs) for _ in range(_copies(shape._replace(layout="plain")))]
    return [partial(linear, weight=weight) for weight in weights]


def humming_products(shape: Weight) -> list[Product]:
    """There are none without the `humming-kernels` package, or for a weight that is not NVFP4 or INT4."""
    if not (config := _humming_config(shape.layout)) or torch_device() != "cuda" or not find_spec("humming"):
        return []
    from humming.layer import HummingLayer

    weight, layers = _random(shape.outputs, shape.inputs), []
    for _ in range(_copies(shape)):
        layers.append(HummingLayer(*weight.shape, dict(config), torch_dtype=weight.dtype, **_HUMMING_PADDING).cuda())
        layers[-1].load_from_unquantized(weight)
        layers[-1].transform()
    x = _random(8, shape.inputs)
    found, expected = layers[0](x).float(), linear(x, weight).float()
    if not (found - expected).norm() < _QUANTIZING_ERROR * expected.norm():
        raise RuntimeError(f"Humming's product for {shape} is wrong")
    return layers


def round_microseconds(products: Sequence[Product], rows: int, inputs: int) -> float:
    x = _random(rows, inputs)
    return 1e6 * device_seconds(_in_a_graph(lambda: [product(x) for product in products])) / len(products)


def prompt_microseconds(product: Product, rows: int, inputs: int) -> float:
    x = _random(rows, inputs)
    return _sustained_microseconds(_in_a_graph(lambda: product(x)))


def attention_microseconds(heads: Heads, tokens: int) -> float:
    """Causal attention over a whole prompt at once, with no pages."""
    queries, keys, values = (_random(1, count, tokens, heads.size) for count in (heads.queries, *[heads.keys] * 2))
    attend = partial(scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if queries.is_cuda else nullcontext():
        return _sustained_microseconds(attend)


def _humming_config(name: Layout) -> dict[str, Any]:
    if (layout := LAYOUTS[name]).integer:
        return {"dtype": "int4", "group_size": layout.scale_columns}
    nvfp4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    return nvfp4 if layout.title == "NVFP4" else {}


def _copies(shape: Weight) -> int:
    return min(_MOST_COPIES, math.ceil(_COLD_BYTES / (shape.outputs * shape.inputs * LAYOUTS[shape.layout].bits / 8)))


def _sustained_microseconds(work: Callable[[], object]) -> float:
    return 1e6 * sustained_seconds(work, torch.get_device_module(torch_device()).synchronize)


def _in_a_graph(work: Callable[[], object]) -> Callable[[], object]:
    """On a GPU, where ours are in one too."""
    if torch_device() != "cuda":
        return work
    work()  # which compiles, and chooses an algorithm
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=torch_device())
