"""The default method of `attribute`: a weighted mean of three exact measures of each source.

Its fall when it alone is removed misses a source that has a duplicate. Its rise when it alone is
left finds that, but is measured in a prompt unlike the real one. So the few best sources by those
two are removed in every combination, which gives their Shapley values within the real prompt.
"""

from contextlib import suppress
from math import comb

import numpy as np

from tokmap.models.causes.derivatives import NoGradientError
from tokmap.models.causes.removal import Removal
from tokmap.text.ragged import Array

# Of the fall, the Shapley value and the rise. The rise's share was chosen on XQuAD.
WEIGHTS = np.array([0.4, 0.4, 0.2])[:, None, None]
PLAYERS = 4
# The tokens that all variants may compute, in lengths of the row. A candidate takes two variants.
BUDGET = 3.6
FEWEST_CANDIDATES, MOST_CANDIDATES = 12, 24
# To choose candidates by gradients costs about as much as this many more of them.
SCREENING = 4


def in_stages(removal: Removal) -> Array:
    """(Gt, Gs). Many sources that have no gradient to choose among them are all measured."""
    counts, is_used = removal.counts, removal.counts.any(0)
    room = MOST_CANDIDATES
    if removal.hides:
        room = int(BUDGET / removal.variant_share - 2**PLAYERS) // 2
        room = min(max(room, FEWEST_CANDIDATES), MOST_CANDIDATES)
    values = np.zeros(counts.shape)
    if not removal.deletes and is_used.sum() > room + SCREENING:
        with suppress(NoGradientError):
            values = _by_gradients(removal)
            is_used = _best(np.abs(values), counts, room)
    singles = np.diag(is_used)[is_used]
    found = removal.falls(np.vstack([singles, is_used & ~singles, is_used]), 0.7)
    falls, rises = found[: len(singles)], found[-1] - found[len(singles) : -1]
    players = _best((np.nan_to_num(falls) + np.nan_to_num(rises)).T, counts[:, is_used], PLAYERS)
    shapley = falls.copy()
    shapley[players] = _shapley_values(removal, singles[players], falls[players])
    # Under deletion a target may be among the sources, and has no value where it is gone.
    measures = np.stack([falls, shapley, rises])
    values[:, is_used] = (WEIGHTS * np.where(np.isnan(measures), falls, measures)).sum(0).T
    return values


def _shapley_values(removal: Removal, players: Array, falls: Array) -> Array:
    """(n, Gt), for `(n, Gs)` single sources whose own `falls` are known."""
    count = len(players)
    sets = np.arange(2**count)[:, None] >> np.arange(count) & 1 != 0
    sizes, table = sets.sum(1), np.zeros((len(sets), falls.shape[1]))
    table[sizes == 1], table[sizes > 1] = falls, removal.falls(sets[sizes > 1] @ players, 0.3)
    chances = np.array([1 / (count * comb(count - 1, size)) for size in range(count)] + [0])
    weights = np.where(sets, chances[sizes - 1, None], -chances[sizes, None])
    values: Array = weights.T @ table
    return values


def _by_gradients(removal: Removal) -> Array:
    """The mean of those with every source, and without the best, which brings a duplicate out."""
    none = np.zeros((1, removal.counts.shape[1]), bool)
    first = removal.derivatives(none, by_target=False)[0] * removal.counts
    removed = np.stack([_best(first, removal.counts, count) for count in (1, 3)])
    later = removal.derivatives(removed, by_target=False) * removal.counts
    means: Array = (first + later.sum(0)) / (1 + (~removed).sum(0))
    return means


def _best(values: Array, counts: Array, count: int) -> Array:
    """(Gs,) bool: that many of the sources, which all targets take in turns, best first."""
    values = np.where(counts, values, -np.inf)
    ranks = (-values).argsort(1, "stable").argsort(1)
    order = np.lexsort((-values.max(0), np.where(values > 0, ranks, ranks.size).min(0)))
    return np.isin(np.arange(values.shape[1]), order[:count])
