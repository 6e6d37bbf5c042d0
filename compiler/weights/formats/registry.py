"""Every quantized format that recipec reads."""

from recipec.compiler.weights.formats.fp8 import FP8
from recipec.compiler.weights.formats.int4 import INT4
from recipec.compiler.weights.formats.merging import MergingReader
from recipec.compiler.weights.formats.microscaling import MXFP4, MXFP8
from recipec.compiler.weights.formats.nvfp4 import NVFP4
from recipec.compiler.weights.formats.reader import Reader
from recipec.compiler.weights.formats.sources import Source
from recipec.schema.layouts import LAYOUTS

# In the order in which they are asked to recognise a tensor. The last refuses what it does not take.
RECOGNISED = (INT4[0], MXFP4, MXFP8, NVFP4, FP8)
FORMATS = {name: own for own in (*RECOGNISED, *INT4) for name in (own.layout, LAYOUTS[own.layout].for_matmuls)}


def reader_of(source: Source) -> Reader:
    if source.merge:
        return MergingReader(source, reader_of(source.merge.base))
    return Reader(source) if source.layout == "plain" else FORMATS[source.layout].reader(source)
