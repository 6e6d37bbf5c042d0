"""Finds whether a checkpoint brings a drafter of its own, and settles a recipe's drafter on that."""

from recipec.compiler.checkpoint import Checkpoint
from recipec.compiler.checkpoint_tensors import tensor_names
from recipec.compiler.models import read_config
from recipec.compiler.recipe import Drafter
from recipec.compiler.recipe_yaml import Origin
from recipec.compiler.spec import ModelSpec

_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def settle_drafter(drafter: Drafter, target: ModelSpec, checkpoint: Checkpoint | None, origin: Origin) -> Drafter:
    asked = "kind" in drafter.model_fields_set
    if asked and drafter.kind != "mtp":
        return drafter
    config = read_config(target)
    if not config.recurrent:
        lack = "this family has no MTP layer"
    elif checkpoint and not target.random_weights:
        # Not by the config: Qwen3-Next's does not mention the layer, and fine-tuning drops it but keeps the mention.
        stored = any(name.startswith(config.mtp_prefix) for name in tensor_names(checkpoint))
        lack = "" if stored else f"{checkpoint.files.label} has no {config.mtp_prefix}* tensors"
    else:
        lack = "" if asked or any(map(target.config.get, _LAYER_COUNTS)) else "its config names no MTP layer"
    if lack and asked:
        raise origin.error(("drafter", "kind"), f"is mtp, but {lack}; use copy or draft_model")
    if lack:
        return drafter
    defaults = {"copies": True, "reuse_selection": bool(target.config.get("index_share_for_mtp_iteration"))}
    unset = {key: value for key, value in defaults.items() if getattr(drafter, key) is None}
    return drafter.model_copy(update={"kind": "mtp"} | unset)
