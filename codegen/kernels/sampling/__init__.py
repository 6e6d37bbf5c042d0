"""Lowers the sampler. Each op is one launch over chunks of the vocabulary, then one block to a row."""

from recipec.codegen.site import Site, blocks, lowers
from recipec.ops.sampling import logprobs, noise, sampler
from recipec.ops.sampling.sampler import SCORE_CHUNK

_GROUP = 32  # tokens that share one peak
_CANDIDATE_GROUPS = 128  # the groups with the highest peaks, which hold the cut unless the distribution is flat
_SHORT_LIST = 128  # scores
_CUT_WARPS = 16
_ROW_FIELDS = ("count", "rows", "request", "settings")


@lowers(sampler.filter_logits)
def filter_logits(site: Site) -> None:
    capacity, logit_columns = site["logits"]
    columns = site["scores"][1]
    site.reserve("peaks", (capacity, columns // _GROUP), "float32")
    site.reserve("masses", (capacity, columns // _GROUP), "float32")
    site.reserve("chosen", (capacity, _CANDIDATE_GROUPS), "int32")
    site.reserve("shortlisted", (capacity, _SHORT_LIST), "float32")
    site.launch(
        "score_tokens",
        [columns // SCORE_CHUNK, capacity],
        vocabulary=site["counts"][0],
        logit_columns=logit_columns,
        columns=columns,
        mask_words=site["masks"][1] if "masks" in site else None,
        chunk=SCORE_CHUNK,
        group=_GROUP,
        lowest=sampler.LOWEST,
    )
    site.launch(
        "find_cut",
        [capacity],
        warps=_CUT_WARPS,
        early=_ROW_FIELDS,
        cut_threads=32 * _CUT_WARPS,
        columns=columns,
        group=_GROUP,
        candidate_groups=_CANDIDATE_GROUPS,
        short_list=_SHORT_LIST,
        sweep=8192,
        lowest=sampler.LOWEST,
    )


@lowers(sampler.draw_drafts, sampler.verify_drafts)
def draw(site: Site) -> None:
    capacity, columns = site["rows"][0], site["scores"][1]
    chunks = columns // SCORE_CHUNK
    site.reserve("best_scores", (capacity, chunks), "float32")
    site.reserve("best_tokens", (capacity, chunks), "int32")
    launches = (("draw_chunks", [chunks, capacity], 4, ()), ("pick_token", [capacity], 1, _ROW_FIELDS))
    for template, grid, warps, early in launches:
        site.launch(
            template,
            grid,
            warps=warps,
            early=early,
            verifies=site.op.name == sampler.verify_drafts.__name__,
            columns=columns,
            chunk=SCORE_CHUNK,
            below_one=noise.BELOW_ONE,
            residual_floor=sampler.RESIDUAL_FLOOR,
        )


@lowers(logprobs.report_logprobs)
def report_logprobs(site: Site) -> None:
    """One launch, since in most rounds it has nothing to do."""
    (capacity, logit_columns), vocabulary = site["logits"], int(site.op.attributes["vocabulary"])
    groups = blocks(vocabulary, _GROUP)
    site.reserve("peaks", (capacity, groups), "float32")
    site.reserve("masses", (capacity, groups), "float32")
    site.launch(
        "report_logprobs",
        [capacity],
        warps=8,
        early=["count", "rows"],  # and a field of the request that only the host writes
        vocabulary=vocabulary,
        logit_columns=logit_columns,
        groups=groups,
        group=_GROUP,
        sweep=256,
        lowest=sampler.LOWEST,
    )
