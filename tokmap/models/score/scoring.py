"""`score`: what to ask of each kind of language model, and how the readings make groups' values."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from tokmap._arguments import check_choice
from tokmap._arrays.numpy_library import NUMPY
from tokmap._errors import InputError, InputTypeError
from tokmap.analysis.surprisal import token_surprisal as surprisals
from tokmap.analysis.surprisal.token_surprisal import ENDS_WORD, LEFT_OUT, NEXT_ID, PREDICTOR, RULE
from tokmap.analysis.surprisal.word_boundaries import (
    PLAIN,
    SPACE,
    WHITESPACE,
    carries_spaces,
    check_correction,
    leading_spaces,
)
from tokmap.batch.batch import Batch
from tokmap.batch.images import placed_images
from tokmap.groups.groups import Groups, as_groups
from tokmap.models.adapter.head import find_head
from tokmap.models.adapter.model import Model
from tokmap.models.options import Masking, Measure, ScoreOptions
from tokmap.models.run.checks import OWN_TOKENIZER, sides_of
from tokmap.models.run.job import Job
from tokmap.models.score.lens import Lens
from tokmap.models.score.logits import CPU_LOGITS
from tokmap.models.score.predictions import LogitRequests, Predictor
from tokmap.models.score.scored_tokens import TokenWeights, weights_of, with_decoder_start
from tokmap.models.score.windowing import check_window, cut_windows
from tokmap.text.ragged import Array, Ragged, owners

# Each measure's values, by layer and scored token.
Measured = dict[str, Array]


class Scoring:
    def __init__(self, model: Model, given: Groups | Batch, options: ScoreOptions) -> None:
        self.options, self.measures = options, _check_measures(options.measures)
        self.correction = check_correction(options.correction)
        check_choice("masking", options.masking, get_args(Masking))
        self.groups, self.model = as_groups(given), model
        surprisals.check_unshifted("score", self.groups)
        batch, tokenizer = self.groups._batch, options.tokenizer
        self.vocabulary = batch._columns.vocabulary
        if tokenizer is not None:
            surprisals.check_tokenizer_type(tokenizer)
            surprisals.check_tokenizer(batch, tokenizer)
            self.vocabulary = tokenizer._vocabulary

        started, added = with_decoder_start(model, batch)
        _, sides = sides_of(model, "decoder", started, started, options.source)
        self.job = job = Job(model, sides, options.inputs, options.max_tokens, has_windows=True)
        self.head, self.batch = job.trials.found(find_head), job.batches[job.side]
        told = f"{model.name} predicts only {self.head.width} ids"
        surprisals.check_width(batch, self.vocabulary, self.head.width, told, OWN_TOKENIZER)
        window, overlap = check_window(job, options.window, options.overlap)
        self.is_windowed = self.batch.lengths.max(initial=0) > window
        if self.is_windowed:
            job.check_may_cut(f"windows of {window} tokens", job.side)
            for image in placed_images(self.batch._columns):
                if self.batch.lengths[image.row] > window:
                    raise InputError(
                        f"row {image.row} has an image, so it cannot be read in windows of "
                        f"{window} tokens: it has {self.batch.lengths[image.row]}"
                    )
        if added.any() or self.head.kind == "masked":
            job.check_may_rearrange(
                "rows with a start token added" if added.any() else "masked copies"
            )
        lens = None if options.layers is None else Lens(job, self.head, options.layers)
        shape, beside = self.groups._plan.shape, 3 * 4 * CPU_LOGITS
        if lens:
            width = min(int(self.batch.lengths.max(initial=0)), window)
            most = width * len(batch) if job.as_given else max(job.most_tokens, width)
            beside += lens.bytes_for(min(most, width * len(batch)))
        job.check_room(shape, "fewer groups", beside, window=window)
        self.windows = cut_windows(self.batch, window, overlap, self.head.kind == "masked")
        joins_whitespace = isinstance(given, Batch) and "surprisal" in self.measures
        scored = weights_of(self.groups, joins_whitespace, tokenizer)
        places = (
            np.cumsum(batch.attention_mask != 0) - 1 + np.cumsum(added)[owners(batch.row_offsets)]
        )
        self.scored = scored._replace(tokens=places[scored.tokens])
        self.predictor = Predictor(job, self.head, self.measures, lens)

    def _copies(self, windows: Array) -> tuple[Array, Ragged | None]:
        """The row of each of these windows, and its tokens in that row unless it has them all."""
        rows = self.windows.rows[windows]
        if not self.is_windowed:
            return rows, None
        tokens = self.windows.tokens.take(windows)
        firsts = self.batch.row_offsets[rows][owners(tokens.offsets)]
        return rows, Ragged(tokens.offsets, tokens.values - firsts)

    def run(self) -> dict[str, Tensor]:
        scored, measured = self._masked() if self.head.kind == "masked" else self._causal()
        plan, firsts, results = self.groups._plan, scored.firsts(), dict[str, Tensor]()
        count = int(plan.row_offsets[-1])
        has_value = plan.matrix(np.bincount(scored.groups[firsts], minlength=count) > 0, False)
        is_unknown = surprisals.unknown_groups(self.groups, self.vocabulary)
        for name in self.measures:
            if name == "surprisal":
                weights, is_void = scored.weights, surprisals.void_groups(self.groups, has_value)
            else:
                weights, is_void = firsts, ~has_value | self.groups._is_cut
                is_void |= surprisals.has_unpredicted_tokens(self.groups)
            terms = np.where(weights, measured[name] * weights, 0)
            sums = [plan.matrix(np.bincount(scored.groups, each, count), 0) for each in terms]
            values = np.where(is_void | is_unknown, np.nan, sums).astype(np.float32)
            values = values[0] if self.options.layers is None else values.swapaxes(0, 1).copy()
            results[name] = torch.as_tensor(values, device=self.model.device)
        return results

    def _needed(self, counts: Array) -> TokenWeights:
        """Those whose token `counts`, and which a measure reads."""
        scored = self.scored.only(counts[self.scored.tokens])
        return scored if "surprisal" in self.measures else scored.only(scored.firsts())

    def _causal(self) -> tuple[TokenWeights, Measured]:
        """For a decoder too. Each output is read once, in the first window that has it."""
        batch, width, correction = self.batch, self.head.width, self._correction()
        given = batch, self.vocabulary, self.options.tokenizer, width, correction
        table = surprisals.position_table(*given)
        is_predicted = table[:, PREDICTOR] >= 0
        table[is_predicted, PREDICTOR] = np.flatnonzero(is_predicted) - 1  # as in one long row
        scored = self._needed(table[:, PREDICTOR] != LEFT_OUT)
        predictors, has_predictor = table[scored.tokens, PREDICTOR], is_predicted[scored.tokens]
        is_corrected = surprisals.corrected_groups(self.groups, correction)[scored.groups]
        word_ends = scored.tokens[is_corrected & (table[scored.tokens, ENDS_WORD] != 0)]
        read = np.union1d(predictors[has_predictor], word_ends)

        copies = self.windows.window_of_token[read]
        opens_group = np.isin(read, predictors[scored.firsts()])
        asked = LogitRequests(
            copies,
            self.windows.positions[read],
            table[read, NEXT_ID:],
            opens_group,
            table[read, RULE],
        )
        rules = (PLAIN, SPACE, WHITESPACE) if correction else (PLAIN,)
        flags = np.stack([leading_spaces(self.vocabulary, width, rule) for rule in rules])
        readings = self.predictor.read(
            *self._copies(np.arange(len(self.windows.rows))), asked, flags
        )

        def by_token(values: Array) -> Array:
            spread = np.full((len(values), len(table), *values.shape[2:]), np.nan)
            spread[:, read] = values
            return spread

        logs = by_token(readings.log_probabilities)
        corrected, plain = (
            surprisals.token_surprisal(NUMPY, logs, table[None], each)[:, scored.tokens]
            for each in (True, False)
        )
        return scored, {"surprisal": np.where(is_corrected, corrected, plain)} | {
            name: np.where(has_predictor, by_token(values)[:, predictors], np.nan)
            for name, values in (("entropy", readings.entropy), ("rank", readings.rank))
        }

    def _correction(self) -> int:
        is_read = "surprisal" in self.measures
        is_asked = surprisals.corrected_groups(self.groups, self.correction).any()
        if not (is_asked and is_read and self.head.kind == "causal"):
            return PLAIN
        if self.vocabulary.leading_bytes is None:
            raise InputError(
                "the correction must know which tokens start with a space, and a batch that was "
                "stored or came from from_hf does not: pass tokenizer=, or correction=False"
            )
        return self.correction if carries_spaces(self.vocabulary) else PLAIN

    def _masked(self) -> tuple[TokenWeights, Measured]:
        """A copy of a window hides one token and the later ones of a group, or all of the group."""
        batch, windows, masking = self.batch, self.windows, self.options.masking
        mask_id, total = self._mask_id(), len(batch.ids)
        scored = self._needed(batch.sequence_ids >= 0)
        own = self.scored.only(self.scored.is_own & (batch.sequence_ids[self.scored.tokens] >= 0))
        members = own.groups * total + own.tokens  # ascending
        groups = np.where(scored.is_own & (masking != "token"), scored.groups, -1)
        tokens = np.where(scored.is_own & (masking == "word"), -1, scored.tokens)
        keys = np.column_stack([windows.window_of_token[scored.tokens], groups, tokens])
        distinct, copies = np.unique(keys, axis=0, return_inverse=True)

        def hide(chosen: Array, ids: Array, columns: Callable[[Array, Array], Array]) -> None:
            seen = windows.tokens.take(distinct[chosen, 0])
            rows = owners(seen.offsets)
            _, group, token = distinct[chosen[rows]].T
            sought = group * total + seen.values
            is_member = members.take(np.searchsorted(members, sought), mode="clip") == sought
            hidden = np.flatnonzero((seen.values == token) | (is_member & (seen.values > token)))
            ids[rows[hidden], columns(rows[hidden], hidden - seen.offsets[rows[hidden]])] = mask_id

        picks = batch.ids[scored.tokens, None].astype(np.int64)
        asked = LogitRequests(
            copies.ravel(),
            windows.positions[scored.tokens],
            picks,
            scored.firsts(),
            np.full(len(picks), PLAIN),
        )
        flags = np.zeros((1, self.head.width), bool)
        logs, entropy, rank = self.predictor.read(*self._copies(distinct[:, 0]), asked, flags, hide)
        return scored, {"surprisal": -logs[..., 2], "entropy": entropy, "rank": rank}

    def _mask_id(self) -> int:
        mask_id, name = self.vocabulary.mask_id, self.model.name
        if self.vocabulary.leading_bytes is None:
            raise InputError(
                f"{name} is a masked model, and a batch that was stored or came from from_hf does "
                "not know its mask token: pass tokenizer="
            )
        if mask_id is None or mask_id >= (self.model.vocabulary_size("") or self.head.width):
            raise InputError(
                f"{name} is a masked model, but this tokenizer has no mask token that it knows: "
                "encode with this model's tokenizer"
            )
        return mask_id


def _check_measures(measures: Any) -> tuple[Measure, ...]:
    names = [measures] if isinstance(measures, str) else measures
    if not isinstance(names, list | tuple):
        raise InputTypeError(f"measures must be a list of names, not {type(measures).__name__}")
    if not names:
        raise InputError("measures names nothing to measure")
    for name in names:
        check_choice("each of measures", name, get_args(Measure))
    return tuple(dict.fromkeys(names))
