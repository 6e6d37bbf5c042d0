
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def key_of(value):
    """An int32 that is ordered as the floats are."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def value_of(key):
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def terms(score, pivot, top, BY_MASS: tl.constexpr):
    if BY_MASS:
        return tl.where(score >= pivot, tl.exp(score - top), 0.0)
    else:
        return tl.where(score >= pivot, 1.0, 0.0)


@triton.jit
def among(score, pivot, top, BY_MASS: tl.constexpr):
    """How many scores reach the pivot, or how much mass they have."""
    return tl.sum(terms(score, pivot, top, BY_MASS))


@triton.jit
def over_row(row_scores, pivot, top, BY_MASS: tl.constexpr):
    total = tl.zeros((16384,), tl.float32)
    for start in range(0, 1024, 16384):
        ids = start + tl.arange(0, 16384)
        total += terms(tl.load(row_scores + ids, mask=ids < 1024, other=-float("inf")), pivot, top, BY_MASS)
    return tl.sum(total)


@triton.jit
def find_cut(logits, masks, text, counts, logit_bias, rows, count, request, settings, scores, laws, peaks, masses, chosen):
    row = tl.program_id(0).to(tl.int64)
    alive = row < tl.load(count, cache_modifier=".cg")
    slot = tl.load(rows + row * 8 + 1, mask=alive, other=0, cache_modifier=".cg")
    cell = tl.load(rows + row * 8 + 5, mask=alive, other=0, cache_modifier=".cg")
    top_k = tl.load(request + slot.to(tl.int64) * 960 + 10, cache_modifier=".cg")
    temperature = tl.load(settings + slot.to(tl.int64) * 960 + 0, cache_modifier=".cg")
    top_p = tl.load(settings + slot.to(tl.int64) * 960 + 1, cache_modifier=".cg")
    min_p = tl.load(settings + slot.to(tl.int64) * 960 + 2, cache_modifier=".cg")
    gdc_wait(); gdc_launch_dependents()
    if not alive:
        return
    row_scores = scores + cell.to(tl.int64) * 1024
    g = tl.arange(0, 32)
    peak = tl.load(peaks + row * 32 + g, mask=g < 32, other=-3.4028234663852886e+38)
    mass = tl.load(masses + row * 32 + g, mask=g < 32, other=0.0)
    top = tl.max(peak)
    kept = tl.sum(mass * tl.exp(peak - top))
    cut = tl.full((), -3.4028234663852886e+38, tl.float32)
    if temperature == 0:
        cut = top
        kept = 1.0
    elif (top_k > 0) | (top_p < 1.0) | (min_p > 0.0):
        min_p_cut = tl.where(min_p > 0.0, top + tl.log(tl.maximum(min_p, 1e-37)), cut)

        # A floor that few enough peaks reach. Any will do, so the low bits of its key are not searched.
        low, high = key_of(cut) >> 15, key_of(top) >> 15
        while low < high:
            middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
            pivot = value_of(middle << 15)
            enough = among(peak, pivot, top, False) >= 129
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle - 1)
        floor = value_of((low + 1) << 15)
        reaches = peak >= floor
        rank = tl.cumsum(reaches.to(tl.int32), 0)
        own_chosen = chosen + row * 128
        tl.store(own_chosen + rank - 1, g, mask=reaches)
        tl.debug_barrier()
        i = tl.arange(0, 4096)
        filled = i // 32 < tl.max(rank)
        first_id = tl.load(own_chosen + i // 32, mask=filled, other=0) * 32
        candidates = tl.load(row_scores + first_id + i % 32, mask=filled, other=-float("inf"))

        if top_k > 0:
            suffice = among(candidates, floor, top, False) >= top_k
        else:
            suffice = (min_p_cut >= floor) | ((top_p < 1.0) & (among(candidates, floor, top, True) >= top_p * kept))
        if suffice & (floor <= top):  # else more peaks tie for the top than there are candidates
            cut = floor
            if top_k > 0:
                low, high = key_of(cut), key_of(top)
                while low < high:
                    middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
                    pivot = value_of(middle << 0)
                    enough = among(candidates, pivot, top, False) >= top_k
                    low = tl.where(enough, middle, low)
                    high = tl.where(enough, high, middle - 1)
                cut = value_of(low)
                kept = among(candidates, cut, top, True)
            if top_p < 1.0:
                low, high = key_of(cut), key_of(top)
                while low < high:
                    middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
                    pivot = value_of(middle << 0)
                    enough = among(candidates, pivot, top, True) >= top_p * kept
                    low = tl.where(enough, middle, low)
                    high = tl.where(enough, high, middle - 1)
                cut = value_of(low)
            cut = tl.maximum(cut, min_p_cut)
            kept = among(candidates, cut, top, True)
        else:
            if top_k > 0:
                low, high = key_of(cut), key_of(top)
                while low < high:
                    middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
                    pivot = value_of(middle << 0)
                    enough = over_row(row_scores, pivot, top, False) >= top_k
                    low = tl.where(enough, middle, low)
                    high = tl.where(enough, high, middle - 1)
                cut = value_of(low)
                kept = over_row(row_scores, cut, top, True)
            if top_p < 1.0:
                low, high = key_of(cut), key_of(top)
                while low < high:
                    middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
                    pivot = value_of(middle << 0)
                    enough = over_row(row_scores, pivot, top, True) >= top_p * kept
                    low = tl.where(enough, middle, low)
                    high = tl.where(enough, high, middle - 1)
                cut = value_of(low)
            cut = tl.maximum(cut, min_p_cut)
            kept = over_row(row_scores, cut, top, True)
    tl.store(laws + 2 * cell, cut)
    tl.store(laws + 2 * cell + 1, top + tl.log(kept))
