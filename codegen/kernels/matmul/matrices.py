"""What `weights.j2` must know of the matrix that an op reads."""

from recipec.codegen.kernel import Constants
from recipec.codegen.site import Site
from recipec.schema.layouts import LAYOUTS, Layout


def layout_of(site: Site) -> Layout:
    return LAYOUTS[str(site.op.attributes.get("layout", "plain"))].name


def matrix_shape(site: Site) -> tuple[int, int]:
    """With any padding."""
    rows, columns = site["weight"]
    return rows, columns * LAYOUTS[layout_of(site)].item_columns


def matrix_constants(site: Site) -> Constants:
    layout, (rows, inputs) = LAYOUTS[layout_of(site)], matrix_shape(site)
    scale_count, scale_stride = site["scales"] if "scales" in site.buffers else (1, 0)
    return {
        "quantized": layout.quantized,
        "code_type": layout.code,
        "scale_type": layout.scale,
        "float_scales": layout.float_scales,
        "four_bit": layout.item_columns == 2,
        "inputs": inputs,
        "scale_rows": rows // scale_count,
        "scale_columns": layout.scale_columns if layout.quantized else inputs,
        "scale_stride": scale_stride,
        "factor_rows": rows // site["factors"][0] if "factors" in site.buffers else None,
    }
