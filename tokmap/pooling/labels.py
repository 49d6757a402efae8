"""The text that stands for each group."""

import itertools

import numpy as np

from tokmap.batch.batch import Batch
from tokmap.pooling.grouping import Grouping
from tokmap.pooling.plan import Plan
from tokmap.text.ragged import Array

REST = "[rest]"


def row_labels(
    batch: Batch, row: int, grouping: Grouping, plan: Plan, places: Array, rest: str
) -> list[str]:
    first, stop = plan.row_offsets[row : row + 2]
    sources: list[list[int]] = [[] for _ in range(first, stop)]
    for asked in range(*grouping.row_offsets[row : row + 2]):
        sources[places[asked] - first].append(asked)
    encoding = batch[row]
    tokens = encoding.tokens
    texts = [strings[row] for strings in (batch.texts, batch.pairs) if strings is not None]

    def text_of(sequence: int, spans: Array) -> str:
        return texts[sequence][spans[:, 0].min() : spans[:, 1].max()]

    def text_at(positions: Array) -> str:
        """Runs of neighbouring tokens as their text, and inserted tokens as themselves."""
        sequences, spans = encoding.sequence_ids[positions], encoding.char_spans[positions]
        breaks = (np.diff(positions) != 1) | (np.diff(sequences) != 0) | (sequences[1:] < 0)
        bounds = sorted({0, *np.flatnonzero(breaks) + 1, len(positions)})
        return " ".join(
            tokens[positions[a]] if sequences[a] < 0 else text_of(sequences[a], spans[a:b])
            for a, b in itertools.pairwise(bounds)
        )

    def label(group: int, asked: list[int]) -> str:
        positions = plan.positions[plan.offsets[group] : plan.offsets[group + 1]]
        if not asked and rest == "merge":
            return REST
        if grouping.names is not None and asked:
            return " + ".join(grouping.names[asked])
        if not asked or grouping.are_tokens or not texts:
            return " ".join(tokens[position] for position in positions)
        if grouping.spans is not None:
            return text_of(grouping.spans[asked[0], 0], grouping.spans[asked, 1:])
        if grouping.words is not None:
            words = grouping.words[asked]
            second = batch.row_word_offsets[row] + batch._columns.words().bounds[row, 0, 1]
            return text_of(int(words[0] >= second), batch.word_spans[words])
        return text_at(positions)

    return [label(first + index, asked) for index, asked in enumerate(sources)]
