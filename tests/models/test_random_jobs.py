"""Every call on random models, rows, padding and groups, against each row alone in eager attention.

Its neighbours, the passes that it shares and the prefixes that it resumes from must not show.
"""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings

import tokmap
from tests.pooling import definition
from tests.pooling.definition import rngs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from scripts import plain_edits as oracle
from scripts import tiny_models
from tests.models import plain_scores as plain
from tests.models.test_editing import tiny
from tokmap.models.causes import stages

assert_close = functools.partial(
    torch.testing.assert_close, atol=5e-4, rtol=1e-3, check_dtype=False, equal_nan=True
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
few = settings(max_examples=settings().max_examples // 8)

# Learned and rotary positions, windows, a soft cap, sinks, and layers without attention.
MODELS = ["gpt2", "opt", "llama", "mistral", "gemma2", "gpt_oss", "lfm2"]
# Experts would turn rounding into another choice of them.
OPTIONS = {"gpt_oss": {"num_experts_per_tok": 4}}
WORDS = ["a", "So", "is", "No.", "the,", "Up.\n", "boats"]
HEADS = tiny_models.SETTINGS["num_heads"]


class Case:
    def __init__(self, rng, may_have_hook=True):
        self.rng, self.name = rng, str(rng.choice(MODELS))
        self.model, self.eager = (
            tiny(self.name, each, **OPTIONS.get(self.name, {})) for each in (None, "eager")
        )
        self.layers = tokmap.attention_layers(self.model)
        sizes = rng.integers(2, rng.choice([5, 14]), rng.integers(1, 4))
        batch = plain.letters(rng.choice(["$A", "<s> $A"])).encode_batch(
            [" ".join(rng.choice(WORDS, size)) for size in sizes]
        )
        width = int(batch.lengths.max() + rng.choice([0, 3]))
        # In transformers 4, padding on the left leaks through LFM2's convolutions.
        sides = ["right"] if self.name == "lfm2" else ["left", "right"]
        self.batch, self.rows = batch.pad(width, side=rng.choice(sides)), range(len(sizes))
        self.is_real = self.batch.matrix("attention_mask") != 0
        self.max_tokens = [None, None, 1, 40, 300][rng.integers(5)]
        self.has_hook = may_have_hook and rng.random() < 0.2

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            if self.has_hook:
                stack.enter_context(self.model.register_forward_hook(lambda *_: None))
            yield self.model

    def groups(self, most, start=0, stop=1):
        """In that part of each row: runs, scattered tokens, or both; some of them empty."""
        rng, places = self.rng, self.is_real.cumsum(1) / self.is_real.sum(1, keepdims=True)
        numbers = rng.integers(-1, most, places.shape)
        if rng.random() < 0.7:
            numbers = np.where(rng.random(places.shape) < 0.1, -1, np.sort(numbers))
            shares = ((places - start) / (stop - start) * places.shape[1]).astype(int)
            numbers = np.take_along_axis(numbers, shares.clip(0, places.shape[1] - 1), 1)
        numbers[(places <= start) | (places > stop)] = -1
        groups = self.batch.groups(numbers, labels=list("abcdefgh"[:most]))
        return groups + self.groups(1, start, stop) if rng.random() < 0.2 else groups

    def members(self, groups, row):
        """(G, T) for the row without its padding."""
        return None if groups is None else oracle.members(groups)[row][:, self.is_real[row]]

    def ids(self, row):
        return torch.tensor(self.batch.matrix("ids")[row, self.is_real[row]]).long()

    def ones(self, row):
        return torch.ones(len(self.layers), 1, HEADS, *[len(self.ids(row))] * 2)

    def outputs(self, ids, before=None, after=None, **options):
        before, after = (None if each is None else {None: each} for each in (before, after))
        with oracle.multiplied(self.eager, before, after):
            return self.eager(ids[None], use_cache=False, **options)

    def logs(self, ids, before=None, after=None):
        """(T,) Each token's log-probability, and 0 for the first."""
        logs = self.outputs(ids, before, after).logits[0, :-1].double().log_softmax(1)
        return torch.nn.functional.pad(logs.gather(1, ids[1:, None])[:, 0], (1, 0))

    def some(self, items):
        return self.rng.permutation(items)[: self.rng.integers(1, 3)].tolist()


def links(keys, queries):
    """(T, T) from `(T,)` each, either of which may be None."""
    return (~keys if queries is None else queries)[:, None] & (True if keys is None else keys)


class Sources:
    """Of one row, as the manual defines their removal."""

    def __init__(self, case, row, target, sources, removal, for_leaks):
        self.case, self.row, self.ids = case, row, case.ids(row)
        self.target, self.members = case.members(target, row), case.members(sources, row)
        self.target[:, 0] = self.members[:, 0] = False
        self.is_later = self.members.any(0).flip(0).cumsum(0).flip(0) == 0
        comes_first = (self.target[:, None] & (self.members.cumsum(1) > 0)).any(2)
        self.counts = comes_first & ~(self.target[:, None] & self.members).any(2)
        predicted_in = (self.target[:, None, 1:] & self.members[:, :-1]).sum(2) * self.counts
        is_a_source = (self.target[:, None] & self.members).any(2).any(1, keepdim=True)
        least = torch.where(is_a_source, self.target.sum(1, keepdim=True).clamp(min=1), 1)
        leaks = (predicted_in >= least).any(1) & (removal == "hide")
        self.counts &= (leaks == for_leaks)[:, None]
        if for_leaks:
            removal = "delete"
        elif removal == "hide" and (self.target[~leaks, 1:] & ~self.is_later[:-1]).any():
            removal = "mask"
        self.removal = removal

    def links(self, source):
        return links(self.members[source], self.is_later if self.removal == "hide" else None)

    @torch.no_grad()
    def value(self, removed=()):
        """(Gt,), and NaN for a target that loses tokens."""
        if self.removal == "delete":
            kept = ~self.members[list(removed)].any(0)
            values = self.target[:, kept].double() @ self.case.logs(self.ids[kept])
            return values.where(~self.target[:, ~kept].any(1), np.nan)
        factors = self.case.ones(self.row)
        for source in removed:
            factors *= ~self.links(source)
        return self.target.double() @ self.case.logs(self.ids, factors)

    def each(self):
        clean = self.value()
        return torch.stack([clean - self.value([i]) for i in range(len(self.members))], 1)

    def gradient(self):
        factors = torch.ones(len(self.members), requires_grad=True)
        linked = torch.stack([self.links(each) for each in range(len(factors))])
        product = torch.where(linked, factors[:, None, None], 1).prod(0)
        values = self.target.double() @ self.case.logs(self.ids, self.case.ones(self.row) * product)
        return torch.stack([torch.autograd.grad(x, factors, retain_graph=True)[0] for x in values])

    def auto(self):
        """For at most four sources, all of which then get their Shapley value."""
        used, found = self.counts.any(0).nonzero()[:, 0].tolist(), torch.zeros(self.counts.shape)
        value = functools.cache(lambda removed: self.value(sorted(removed)))

        def fall(source, others):
            return value(frozenset(others)) - value(frozenset([*others, source]))

        for source in used:
            orders = itertools.permutations(used)
            shapley = torch.stack([fall(source, x[: x.index(source)]) for x in orders]).mean(0)
            alone, rise = fall(source, []), fall(source, set(used) - {source})
            shapley, rise = (each.where(~each.isnan(), alone) for each in (shapley, rise))
            found[:, source] = 0.4 * alone + 0.4 * shapley + 0.2 * rise
        return found


@few
@given(rngs)
def test_attribute(rng):
    case, method = Case(rng), str(rng.choice(["each", "gradient", "auto"]))
    case.has_hook &= len(case.rows) == 1
    removal = str(rng.choice(["hide", "hide", "mask", "delete"][: 3 + (method != "gradient")]))
    if case.name == "lfm2" and method == "gradient":
        removal = "mask"
    meant = "delete" if case.name == "lfm2" and removal == "hide" else removal
    target = case.groups(2, rng.choice([0, 0.7, 0.7]))
    sources = case.groups(3, 0, rng.choice([1, 0.7, 0.6, 0.6])).select(slice(4))
    rows = [
        Sources(case, row, target, sources, meant, x) for row in case.rows for x in (True, False)
    ]
    options = {"method": method, "removal": removal, "max_tokens": case.max_tokens}
    if any(each.removal == "delete" and each.counts.any() for each in rows):
        case.has_hook = False
        if method == "gradient":
            with pytest.raises(ValueError, match=r"no gradient, in row .* predicted inside source"):
                tokmap.attribute(case.model, target, sources, **options)
            return
    with case.running() as model:
        found = tokmap.attribute(model, target, sources, **options)
    expected = torch.zeros(found.shape)
    for each in rows:
        if each.counts.any():
            expected[each.row] += getattr(each, method)().where(each.counts, 0)
    assert_close(found, expected)


@few
@given(rngs)
def test_the_default_gives_a_row_the_values_that_it_has_alone(monkeypatch, rng):
    """With room for so few candidates that gradients must choose them."""
    for name, value in ("FEWEST_CANDIDATES", 3), ("MOST_CANDIDATES", 5), ("SCREENING", 0):
        monkeypatch.setattr(stages, name, value)
    case, start = Case(rng), rng.choice([0, 0.8, 0.8])
    target = case.batch.groups(within=case.groups(1, start))
    sources = case.batch.groups("token", within=case.groups(1, 0, rng.choice([0.5, 0.7, 1])))
    options = {"removal": rng.choice(["hide", "hide", "mask"]), "max_tokens": case.max_tokens}
    found = tokmap.attribute(case.model, target, sources, **options)
    for row in case.rows:
        (alone,) = tokmap.attribute(case.model, target[[row]], sources[[row]], **options)
        assert_close(found[row, : len(alone), : alone.shape[1]], alone)


@few
@given(rngs)
def test_knock_out(rng):
    case, method = Case(rng), str(rng.choice(["exact", "gradient"]))
    target = case.batch.groups("token").select([-1]) + case.groups(1, rng.choice([0, 0.7]))
    keys, queries = case.groups(2), case.groups(2, rng.choice([0, 0.6]))
    keys, queries = [(keys, queries), (keys, None), (None, queries)][rng.integers(3)]
    layers, heads, span = case.some(case.layers), case.some(HEADS), int(rng.integers(1, 4))
    windows = [
        range(max(at - span // 2, 0), min(at + span - span // 2, len(case.layers)))
        for at in map(case.layers.index, layers)
    ]
    head_sets, renormalize = [[each] for each in heads], rng.random() < 0.7
    if rng.random() < 0.3:
        layers, windows = "together", [range(len(case.layers))]
    if rng.random() < 0.3:
        heads, head_sets = "together", [range(HEADS)]
    options = {"layers": layers, "heads": heads, "span": span, "renormalize": renormalize}
    with case.running() as model:
        found = tokmap.knock_out(
            model, target, keys, queries, method=method, max_tokens=case.max_tokens, **options
        )

    def value(row, factors):
        when = "before" if renormalize and keys is not None else "after"
        logs = case.logs(case.ids(row), **{when: factors})
        return logs[case.members(target, row).any(0)].sum()

    for row in case.rows:
        ones, expected = case.ones(row).requires_grad_(), torch.zeros(found.shape[1:])
        (slopes,) = torch.autograd.grad(clean := value(row, ones), ones)
        for at in np.ndindex(expected.shape):
            pair = (x and case.members(x, row)[i] for x, i in ((keys, at[3]), (queries, at[2])))
            is_cut, places = ones < 0, np.ix_(windows[at[0]], [0], head_sets[at[1]])
            is_cut[places] = links(*pair)
            with torch.no_grad():
                is_exact = method == "exact" and is_cut.any()
                expected[at] = clean - value(row, ~is_cut) if is_exact else slopes[is_cut].sum()
        assert_close(found[row], expected)


def open_random_edits(case, stack):
    """Each row's factors, before and after the softmax."""
    rng, factors = case.rng, [[case.ones(row), case.ones(row)] for row in case.rows]
    for _ in range(rng.integers(4)):
        keys, queries = case.groups(1, *sorted(rng.random(2))), case.groups(1, rng.random())
        keys, queries = [(keys, queries), (keys, None), (None, queries)][rng.integers(3)]
        layers, heads = case.some(case.layers), case.some(HEADS) if rng.random() < 0.5 else None
        factor, renormalize = float(rng.choice([0, 0, 0.3, 4])), rng.random() < 0.7
        options = {"factor": factor, "layers": layers, "heads": heads, "renormalize": renormalize}
        stack.enter_context(tokmap.edit_attention(case.model, keys, queries, **options))
        places = np.ix_(list(map(case.layers.index, layers)), [0], heads or range(HEADS))
        for row in case.rows:
            linked = links(*(x and case.members(x, row).any(0) for x in (keys, queries)))
            factors[row][keys is None or not renormalize][places] *= torch.where(linked, factor, 1)
    return factors


@few
@given(rngs)
@torch.no_grad()
def test_reading_under_edits(rng):
    case = Case(rng)
    queries, keys = case.groups(3, rng.choice([0, 0.7])), case.groups(4)
    reducers = dict(zip(("query", "key"), rng.choice(definition.REDUCERS, 2).tolist(), strict=True))
    layers, heads = case.some(case.layers), case.some(HEADS)
    options = {"layers": layers, "heads": heads, **reducers}
    has_positions = not case.is_real[:, 0].all()
    with case.running() as model, contextlib.ExitStack() as edits:
        factors, most = open_random_edits(case, edits), {"max_tokens": case.max_tokens}
        attention = tokmap.read_attention(model, queries, keys, **options, **most)
        states = tokmap.read_hidden_states(model, keys, **most)
        nats = tokmap.score(model, case.batch.groups("token", rest="keep"), **most)["surprisal"]
        with tokmap.capture_attention(model, queries, keys, **options) as captured:
            logits = model(**case.batch.model_inputs("pt", position_ids=has_positions)).logits
    for row in case.rows:
        ids, flags = case.ids(row), {"output_attentions": True, "output_hidden_states": True}
        outputs, is_real = case.outputs(ids, *factors[row], **flags), case.is_real[row]
        assert_close(logits[row, is_real], outputs.logits[0])
        assert_close(-nats[row, 1 : len(ids)], case.logs(ids, *factors[row])[1:])
        weights = torch.tensor(keys.matrix("mean")[row][:, is_real])
        assert_close(states[row], weights @ torch.cat(outputs.hidden_states))
        whole = np.zeros((1, len(layers), len(heads), len(is_real), len(is_real)))
        by_layer = torch.cat([each for each in outputs.attentions if each is not None]).numpy()
        chosen = by_layer[np.ix_(list(map(case.layers.index, layers)), heads)]
        whole[..., is_real[:, None] & is_real] = chosen.reshape(*chosen.shape[:2], -1)
        sides = (definition.rows_of(each)[row : row + 1] for each in (queries, keys))
        expected = torch.tensor(definition.pool_attention(whole, *sides, **reducers))[0]
        assert_close([attention[row], captured.result[row]], [expected] * 2)


@few
@given(rngs)
@torch.no_grad()
def test_windows_under_edits(rng):
    case, window = Case(rng, may_have_hook=False), int(rng.integers(4, 20))
    overlap, tokens = int(rng.integers(window - 2)), case.batch.groups("token", rest="keep")
    with contextlib.ExitStack() as edits:
        factors, options = open_random_edits(case, edits), {"max_tokens": case.max_tokens}
        nats = tokmap.score(case.model, tokens, window=window, overlap=overlap, **options)
    for row in case.rows:
        ids, logs = case.ids(row), {}
        kept = int(ids[0] == 0)  # every window has the start token
        for first in range(kept, len(ids), window - kept - overlap):
            seen = [*range(kept), *range(first, min(first + window - kept, len(ids)))]
            own = (each[..., seen, :][..., seen] for each in factors[row])
            lines = case.outputs(ids[seen], *own).logits[0].log_softmax(1)
            logs = dict(zip(seen, lines, strict=True)) | logs
        expected = torch.stack([logs[at - 1][ids[at]] for at in range(1, len(ids))])
        assert_close(-nats["surprisal"][row, 1 : len(ids)], expected)
