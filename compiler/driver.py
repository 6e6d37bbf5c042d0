"""The passes from a recipe to a bundle, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recipec.compiler import bundle_writer
from recipec.compiler.checkpoint_tensors import read_tensors
from recipec.compiler.fingerprint import fingerprint, tool_versions
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import open_recipe, user_path
from recipec.compiler.resolve import check_targets, resolve
from recipec.schema.codec import encode_program
from recipec.schema.manifest import FORMAT, FORMAT_VERSION, Manifest
from recipec.schema.targets import CPU

DEFAULT_OUTPUT = Path("bundles")


@dataclass(frozen=True)
class Compiled:
    path: Path
    manifest: Manifest
    rebuilt: bool  # False: the bundle was up to date already


def compile_recipe(
    source: str | Path,
    output: Path | None = None,
    *,
    targets: Sequence[str],
    mtp_only: bool = False,
    speculative_token_capacity: int | None = None,
    draft_tokens: int | None = None,
    adaptive: bool | None = None,
    progress: bool = True,
) -> Compiled:
    """Compiles a recipe file, or the default recipe for a Hub id or a checkpoint folder."""
    reporter = Reporter(progress)
    targets = check_targets(targets)
    written = open_recipe(source)
    tools = tool_versions(targets, written.recipe.verifier)

    destination = DEFAULT_OUTPUT / written.recipe.name if output is None else user_path(str(output))
    bundle_writer.clear_leftovers(destination)
    old = bundle_writer.existing_manifest(destination)

    resolved = resolve(
        written,
        targets,
        reporter,
        mtp_only=mtp_only,
        draft_tokens=draft_tokens,
        token_capacity=speculative_token_capacity,
        adaptive=adaptive,
    )
    stored = {
        opened.spec.role: read_tensors(opened.checkpoint, opened.model, reporter, opened.spec.quantize)
        for opened in resolved.models
        if opened.checkpoint and not opened.spec.random_weights
    }
    checkpoints = {opened.spec.role: opened.checkpoint.identity for opened in resolved.models if opened.checkpoint}
    inputs = fingerprint(resolved, checkpoints, tools)
    if old and old.fingerprint == inputs and bundle_writer.is_intact(destination, old):
        return Compiled(destination, old, rebuilt=False)

    # These import torch, which takes longer than everything above.
    from recipec.compiler.programs import build_programs
    from recipec.compiler.shard_writer import plan_shards, write_shards
    from recipec.compiler.standalone_tensors import settle_bands

    if "drafter" in stored and resolved.models[1].model.standalone:
        theirs = stored["target"].bands if "target" in stored else {}
        settled = settle_bands(stored["drafter"].bands, theirs, resolved.models[0].model.config)
        stored["drafter"] = replace(stored["drafter"], bands=settled)
    spec = replace(resolved.spec, bands={role: tensors.bands for role, tensors in stored.items()})
    with reporter.bar("Building kernels", transient=targets == (CPU,)) as bar:
        built = build_programs(spec, bar.show)
    programs = {entry.file: encode_program(program) for entry, program in built.programs.items()}
    text = resolved.models[0].text
    plans = [
        plan
        for opened in resolved.models
        for plan in plan_shards(opened.model, stored.get(opened.spec.role), resolved.spec.dtype)
    ]

    with bundle_writer.staged_bundle(destination) as folder:
        files = bundle_writer.write_files(folder, programs | built.files | (text.files if text else {}))
        files |= write_shards(plans, folder, destination, old, reporter)
        manifest = Manifest(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            name=written.recipe.name,
            fingerprint=inputs,
            tools=tools,
            recipe=resolved.recipe.model_dump(mode="json"),
            checkpoints=checkpoints,
            serving=resolved.serving,
            targets=targets,
            catalog=resolved.spec.catalog,
            arenas=built.arenas,
            buffers=built.buffers,
            shards=tuple(plan.shard for plan in plans),
            cuda=built.cuda,
            files=dict(sorted(files.items())),
            ranks=spec.target.ranks,
        )
        bundle_writer.write_manifest(folder, manifest)
    bundle_writer.remember_shards(destination, manifest)
    return Compiled(destination, manifest, rebuilt=True)
