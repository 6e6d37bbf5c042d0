"""The `train` command."""

import math
import sys
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from recipec.cli import flags
from recipec.runtime.options import device_choice
from recipec.system.paths import expanded


def train(
    source: flags.Recipe,
    output: Annotated[Path, Option("-o", "--output", metavar="DRAFTER", help="A new folder, or one to resume in.")],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="As bench's --workload. Default: the model writes its own questions.")
    ] = None,
    minutes: Annotated[float, Option(metavar="N", help="For generating and training, and not compiling.")] = 10,
    existing: Annotated[
        str | None, Option("--from", metavar="DRAFTER", help="A DSpark or DFlash drafter to adapt: a folder or Hub id.")
    ] = None,
    overrides: flags.Overrides = None,
    chat_template: flags.ChatTemplate = None,
    device: flags.Device = "auto",
    gpu_memory: flags.GpuMemory = None,
) -> None:
    """Train a drafter on a model's own answers."""
    if not 0 < minutes < math.inf:
        raise BadParameter("it must be a number above 0", param_hint="--minutes")

    from recipec._preflight import check_this_machine
    from recipec.runtime.devices import local_target, require_gpu
    from recipec.schema.targets import CPU
    from recipec.tools.bench.workload import read_workload
    from recipec.tools.fitting import recipe_lines
    from recipec.tools.gpus import Gpu, gpu_for

    if device_choice(device) == "cuda":
        require_gpu()
    if device != "cpu":
        check_this_machine("generated")
    gpu = Gpu(CPU, None) if CPU in (device, local_target()) else gpu_for(None, gpu_memory, measured=True)
    workload, folder = read_workload(expanded(prompts)) if prompts else None, expanded(output)

    from recipec.system.pauses import shorten_pauses
    from recipec.tools.train import session

    shorten_pauses()  # the host must keep up with the engine
    plan = session.Plan(source, folder, gpu, minutes, overrides or (), workload, existing, chat_template)
    print(
        f"held out: {session.train(plan)}\nThe drafter is saved. In the recipe, replace any drafter with:",
        file=sys.stderr,
    )
    print("\n".join(recipe_lines(session.recipe_settings(folder))))
