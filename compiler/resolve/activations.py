"""Whether `model.prefill_activations: fp8` can apply."""

from collections.abc import Sequence

from recipec.compiler.recipe.origin import Origin
from recipec.compiler.resolve.opening import OpenedModel
from recipec.compiler.wording import listed
from recipec.schema.layouts import LAYOUTS
from recipec.schema.targets import CPU, capability

_KEY = ("model", "prefill_activations")
_FIRST_CAPABILITY = 89  # whose tensor cores multiply E4M3


def check_fp8_prefill(target: OpenedModel, targets: Sequence[str], origin: Origin) -> None:
    if older := [own for own in targets if own != CPU and capability(own) < _FIRST_CAPABILITY]:
        complaint = f"is fp8, but there are no FP8 tensor cores in {listed(older)}"
        origin.note(_KEY, f"{complaint}; remove it, or compile for sm_{_FIRST_CAPABILITY} or later")
    dense = (own for name, own in target.segments().items() if name.startswith("layers.") and ".experts." not in name)
    layouts = {LAYOUTS[segment.layout] for own in dense for segment in own if not segment.weight.lookup}
    if not any(layout.code == "e4m3" for layout in layouts):
        titles = sorted({layout.title for layout in layouts if layout.quantized})
        held = f"are in {' and '.join(titles)}" if titles else "are not quantized"
        advice = "use an FP8 checkpoint" if titles and not target.spec.quantize else "set model.quantize to fp8"
        origin.note(
            _KEY, f"is fp8, which needs FP8 weights, and this model's projections {held}; remove it, or {advice}"
        )
