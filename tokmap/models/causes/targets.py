"""What is explained: the log-probability of some tokens, or of a classifier's label."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokmap._arguments import check_integer
from tokmap._arrays import on_host
from tokmap._errors import InputError, InputTypeError
from tokmap._kernels.common.flags import ADDED, SPECIAL
from tokmap.analysis.surprisal.token_surprisal import (
    check_unshifted,
    has_unpredicted_tokens,
    unknown_groups,
)
from tokmap.batch.batch import Batch
from tokmap.decoders.steps import BYTE_LETTERS
from tokmap.groups.groups import Groups
from tokmap.models.adapter.head import find_head, logits_in
from tokmap.models.adapter.model import Model
from tokmap.models.run.edits import Edit
from tokmap.models.run.inputs import Inputs, padded
from tokmap.models.run.job import Job
from tokmap.models.run.runner import Prefix, Reader
from tokmap.models.score.logits import Predictions, log_probabilities
from tokmap.text.ragged import Array, Ragged, offsets_of, owners
from tokmap.text.vocabulary import Vocabulary

SPACE_MARKERS = ("Ġ", "▁", " ")
CLOSING_MARKS = ".,;:!?)]}…’”%\n\r\t"


class Target(ABC):
    """A sum of terms in each row. Term i of row b counts for the group `groups[b, i]`, or -1."""

    job: Job
    groups: Array
    width: int  # the most groups in a row
    is_causal: bool  # whether no token changes the outputs before it
    pads_safely: bool  # whether padding leaves its value as it is
    takes_copies = True  # whether a pass may have several rows
    parts = 1  # the passes that give its terms

    @abstractmethod
    def terms(
        self,
        inputs: Inputs,
        part: int,
        readers: Sequence[Reader],
        edits: Sequence[Edit],
        prefix: Prefix | None,
    ) -> Tensor:
        """(b, n) from one pass: 0 for the terms that it does not reach, NaN for deleted ones."""

    @abstractmethod
    def tokens(self, row: int) -> tuple[Array, Array, Array]:
        """For each term its group, its token's number, and that of the token whose output it is."""

    def by_group(self, rows: Array, terms: Array) -> Array:
        """`(R, V, n)` terms of these rows, summed to `(R, V, width)`."""
        sums = np.zeros((*terms.shape[:2], self.width + 1))
        at = np.ix_(*map(np.arange, terms.shape[:2]))
        np.add.at(sums, (at[0][..., None], at[1][..., None], self.groups[rows, None]), terms)
        return sums[..., :-1]


class Tokens(Target):
    """With `as_one`, all of a row's groups are one. `added` counts start tokens put in front."""

    def __init__(self, job: Job, groups: Groups, added: Array, against: Any, as_one: bool) -> None:
        _check_is_text(groups)
        self.job, self.head, plan = job, job.trials.found(find_head), groups._plan
        batch, self.width = job.batches[job.side], 1 if as_one else plan.shape[1]
        self.is_causal, self.pads_safely = self.head.kind == "causal", not self.head.feels_padding
        is_whole = job.as_given or job.extras or job.has_images or job.model.most_padded_positions
        is_whole = is_whole or job.model.searches_its_ids
        self._ends_early = self.is_causal and self.pads_safely and not is_whole
        rows = plan.entry_rows
        given = owners(plan.offsets) - plan.row_offsets[rows]
        numbers = groups._batch.position_ids[plan.tokens] + added[rows]
        (rows, own, numbers), at = np.unique(
            np.stack([rows, given * (not as_one), numbers]), axis=1, return_index=True
        )
        is_masked = self.head.kind == "masked"
        # Nothing predicts a row's first token, so nothing can make it fall.
        kept = (
            batch.sequence_ids[batch.row_offsets[rows] + numbers] >= 0 if is_masked else numbers > 0
        )
        rows, own, numbers, given = rows[kept], own[kept], numbers[kept], given[at][kept]
        offsets = offsets_of(np.bincount(rows, minlength=len(batch)))
        for row in np.flatnonzero(np.diff(offsets) == 0)[:as_one]:
            raise InputError(f"row {row} of the target has no token that the model predicts")
        ids = batch.ids[batch.row_offsets[rows] + numbers].astype(np.int64)
        rivals = np.full(len(ids), -1)
        if against is not None:
            rivals = _rival_ids(batch, against, rows, own, ids)
        if (highest := max(ids.max(initial=0), rivals.max(initial=0))) >= self.head.width:
            raise InputError(f"{job.model.name} predicts {self.head.width} ids, and not {highest}")
        self.groups, self._given_groups, self._numbers, self._ids, self._rivals = (
            padded(Ragged(offsets, column)) for column in (own, given, numbers, ids, rivals)
        )
        self._flags = torch.zeros(self.head.width, dtype=torch.bool, device=job.model.device)
        self._mask_id = batch._columns.vocabulary.mask_id if is_masked else None
        if is_masked:  # each token in a pass of its own, with the later ones of its group masked
            self.parts = self.groups.shape[1]
            if self._mask_id is None:
                raise InputError(
                    f"{job.model.name} is a masked model, but the batch knows no mask token"
                )
            for row in rows[ids == self._mask_id][:1]:
                raise InputError(
                    f"row {row} of the target is the mask token: write the word whose probability "
                    "you want in its place, and it is masked for you"
                )

    def tokens(self, row: int) -> tuple[Array, Array, Array]:
        groups, numbers = (
            each[row, self.groups[row] >= 0] for each in (self.groups, self._numbers)
        )
        return groups, numbers, numbers - (self._mask_id is None)

    def terms(
        self,
        inputs: Inputs,
        part: int,
        readers: Sequence[Reader],
        edits: Sequence[Edit],
        prefix: Prefix | None,
    ) -> Tensor:
        positions, groups = inputs.positions[self.job.side], self.groups[inputs.rows]
        own = np.arange(len(positions))[:, None]
        table = np.full((len(own), max(positions.max(), self._numbers.max(initial=0)) + 2), -1)
        table[own, positions] = np.arange(positions.shape[1])
        columns, is_asked = table[own, self._numbers[inputs.rows]], groups >= 0
        is_deleted = is_asked & (columns < 0)
        if self._mask_id is None:
            columns = columns - 1
            is_asked &= columns >= (prefix.length if prefix else 0)
        else:
            index, groups = np.arange(groups.shape[1]), self._given_groups[inputs.rows]
            hidden = np.nonzero(
                is_asked & ~is_deleted & (groups == groups[:, [part]]) & (index >= part)
            )
            ids = inputs.by_token["input_ids"].copy()
            ids[hidden[0], columns[hidden]] = self._mask_id
            inputs = replace(inputs, by_token=inputs.by_token | {"input_ids": ids})
            is_asked &= (index == part) & ~is_deleted
        if self._ends_early:  # nothing after the last output that is read can change it
            stop = max(columns.max(initial=0, where=is_asked), prefix.length if prefix else 0) + 1
            inputs, edits = inputs.until(stop), [edit.until(stop) for edit in edits]
        predictions = Predictions(self.job, self.head, inputs, readers, edits, prefix)
        device, at = self._flags.device, np.nonzero(is_asked)
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        terms = torch.tensor(np.where(is_deleted, np.nan, 0), dtype=dtype, device=device)
        if not len(at[0]):
            return terms
        picks = np.stack([each[inputs.rows][at] for each in (self._ids, self._rivals)], 1)

        def measure(logits: Tensor, lines: slice) -> Tensor:
            ids = torch.as_tensor(picks[lines], device=logits.device)
            logs = log_probabilities(logits, ids.clamp(min=0), self._flags.to(logits.device))
            return (logs[:, 2] - logs[:, 3].where(ids[:, 1] >= 0, 0)).to(terms)

        places = tuple(torch.as_tensor(each, device=device) for each in at)
        return terms.index_put(places, predictions.read(at[0], columns[at], measure))


def _check_is_text(groups: Groups) -> None:
    """Where `score` gives NaN, a fall would be that of something else than the group's label."""
    check_unshifted("a target", groups)
    for row in np.flatnonzero(has_unpredicted_tokens(groups).any(axis=1))[:1]:
        raise InputError(
            f"row {row} of the target has tokens that the model is given and does not "
            "predict: those of an image, or of a prompt that it reads in both directions"
        )
    is_unknown = unknown_groups(groups, groups._batch._columns.vocabulary)
    for row, group in np.argwhere((is_unknown | groups._is_cut) & groups.mask)[:1]:
        cause = "has an unknown token" if is_unknown[row, group] else "lost tokens to a cut"
        raise InputError(
            f"target {group} of row {row} {cause}, so the model gives no probability of its text: "
            "leave it out with select()"
        )


class Label(Target):
    def __init__(self, job: Job, label: Any, against: Any) -> None:
        model, rows = job.model, len(job.batches[job.side])
        if "ForSequenceClassification" not in " ".join(
            k.__name__ for k in type(model.core).__mro__
        ):
            raise InputTypeError(
                f"{model.name} is no sequence classifier, so target must be Groups of tokens, "
                f"not {type(label).__name__}"
            )
        problem = getattr(model.config, "problem_type", None)
        if model.config.num_labels == 1 or problem == "regression":
            raise InputError(f"{model.name} gives a score, and no probability of a label")
        self.job, self.groups, self.width = job, np.zeros((rows, 1), np.int64), 1
        self._is_multi_label = problem == "multi_label_classification"
        self._labels = _label_indices(model, "target", label, rows)
        self._rivals = None if against is None else _label_indices(model, "against", against, rows)
        layers = job.attention.layers.get(None)
        self.is_causal = layers is not None and layers.is_causal
        # A decoder finds its last token by the config's padding id, which may not be the batch's.
        self.pads_safely = not (self.is_causal or model.has_decoder or job.attention.feels_padding)
        self._padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.takes_copies = not self.is_causal or self._padding_id is not None

    def tokens(self, row: int) -> tuple[Array, Array, Array]:
        ids = self.job.batches[self.job.side][row].ids
        last = np.flatnonzero(ids != self._padding_id).max(initial=0, keepdims=True)
        return self.groups[row], last + 1, last

    def terms(
        self,
        inputs: Inputs,
        part: int,
        readers: Sequence[Reader],
        edits: Sequence[Edit],
        prefix: Prefix | None,
    ) -> Tensor:
        if self.job.model.has_decoder:  # such a classifier makes its decoder's ids itself
            inputs = replace(
                inputs, by_token={n: x for n, x in inputs.by_token.items() if "decoder" not in n}
            )
        logits = logits_in(self.job.run(inputs, readers, edits, prefix, stops=False)).float()
        logs = (
            torch.nn.functional.logsigmoid(logits)
            if self._is_multi_label
            else logits.log_softmax(1)
        )
        own = np.arange(len(logs))
        terms: Tensor = logs[own, self._labels[inputs.rows]]
        if self._rivals is not None:
            terms = terms - logs[own, self._rivals[inputs.rows]]
        return terms[:, None]


def _per_row(name: str, given: Any, rows: int) -> list[Any]:
    given = on_host(given)
    given = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    values = list(given) if is_list else [given] * rows
    if len(values) != rows:
        raise InputError(f"{name} has {len(values)} values, but there are {rows} rows")
    return values


def _label_indices(model: Model, name: str, given: Any, rows: int) -> Array:
    known: Mapping[str, int] = {label: int(index) for index, label in model.config.id2label.items()}
    values = _per_row(name, given, rows)
    for row, value in enumerate(values):
        if isinstance(value, str) and value not in known:
            raise InputError(f"{name} is {value!r} in row {row}, but the labels are {list(known)}")
    most = model.config.num_labels - 1
    return np.array(
        [known[x] if isinstance(x, str) else check_integer(name, x, 0, most) for x in values], int
    )


def _rival_ids(batch: Batch, against: Any, rows: Array, groups: Array, ids: Array) -> Array:
    """For each token of the targets, the id whose log-probability is subtracted there, or -1."""
    vocabulary, given = batch._columns.vocabulary, _per_row("against", against, len(batch))
    firsts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(groups, prepend=-1))
    rivals, sizes = np.full(len(ids), -1), np.diff(firsts, append=len(ids))
    for at, size, row in zip(firsts.tolist(), sizes.tolist(), rows[firsts].tolist(), strict=True):
        first, rival = vocabulary.tokens[ids[at]], given[row]
        if isinstance(rival, str):
            rival = _word_id(vocabulary, rival, first, row)
        rivals[at] = rival = check_integer("against", rival)
        token = vocabulary.tokens[rival] if rival < len(vocabulary) else ""  # it may be partial
        if size > 1 and first in SPACE_MARKERS and token[:1].isdigit():
            rivals[at : at + 2] = ids[at], rival  # both numbers follow a space of its own
        elif size > 1 and rival == ids[at]:
            raise InputError(
                f"against is the target's own first token in row {row}, {token!r}: make the target "
                "start where the two differ"
            )
    return rivals


def _word_id(vocabulary: Vocabulary, word: str, first: str, row: int) -> int:
    """The word's token as it would stand in the place of the token `first`: with its space.

    A closing mark or a line break is taken as it is typed.
    """
    known, bare = vocabulary.token_ids, word.strip(" ")
    is_word, is_word_piece = bare[:1] not in CLOSING_MARKS, "##s" in known
    markers = [each for each in SPACE_MARKERS if is_word and first.startswith(each)]
    if bare[:1].isalnum() and is_word_piece and first.startswith("##"):
        markers = ["##"]  # WordPiece marks what goes on within a word
    if first in SPACE_MARKERS and bare[:1].isdigit():
        markers.append("")
    if not markers and word.startswith(" ") and not is_word_piece:
        markers = [each for each in SPACE_MARKERS if each in known]
    spellings = [bare]
    # A byte-level vocabulary writes a character for each byte. Others may have Ġ as a letter.
    if "Ġ" in known and not (is_word_piece or "▁" in known):
        spellings = ["".join(map(chr, BYTE_LETTERS[list(bare.encode())]))]
    elif bare != bare.lower():
        words = "".join(
            vocabulary.tokens_of(np.flatnonzero(vocabulary.flags & (ADDED | SPECIAL) == 0))
        )
        spellings += [bare.lower()] * (not any(map(words.__contains__, "ABCDE")))
    for token in (marker + spelling for marker in markers or [""] for spelling in spellings):
        if (bare or word == " ") and token in known:
            return known[token]
    raise InputError(
        f"against is {word!r} in row {row}, which is no single token in the place of {first!r}: "
        "give the id of its first token"
    )
