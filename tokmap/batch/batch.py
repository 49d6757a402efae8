"""`Batch`, the public wrapper of `Columns`, and its subclass that decodes a compact file lazily."""

import copyreg
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from tokmap._arguments import check_choice, is_integer
from tokmap._errors import InputError, InputTypeError
from tokmap._files import PathLike, check_path
from tokmap.batch import cutting, images, padding, queries, selection, token_columns, word_rules
from tokmap.batch.columns import Columns
from tokmap.batch.cutting import Truncation
from tokmap.batch.encoding import Encoding
from tokmap.batch.padding import Side
from tokmap.batch.queries import Missing, Unit
from tokmap.batch.stored import files, tables
from tokmap.batch.stored.blocks import Blocks
from tokmap.batch.token_columns import TokenColumns, read_only
from tokmap.text.ragged import Array, rows_of
from tokmap.text.texts import list_rows

if TYPE_CHECKING:
    from pandas import DataFrame

    from tokmap.groups.finding import Occurrence
    from tokmap.groups.groups import By, Groups, IfMissing
    from tokmap.groups.rules import Rest, Shared

# Empty, or the block that was last decoded: its file, its first row and its rows.
LastBlock = list[tuple[Blocks, int, "Batch"]]


class Batch(TokenColumns):
    """Rows of tokens as flat, read-only columns: B rows, N tokens and W words.

    A position in a row is the model's position, since padding is in the columns. Spans and words
    are computed when first read. Batches come from a `Tokenizer`, `from_hf` or `Batch.load`.

    Example:
        >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail", "Why?"])
        >>> batch.row_offsets.tolist()
        [0, 4, 6]
        >>> batch.word_ids.tolist()
        [0, 0, 0, 1, 0, 1]
    """

    _kept = slice(None)

    def __init__(self, _columns: Columns) -> None:
        if not isinstance(_columns, Columns):
            raise InputTypeError("a Batch is made by a Tokenizer, by from_hf or by Batch.load")
        self._columns, self._offsets = _columns, _columns.tokens.row_offsets

    def __reduce__(self) -> Any:
        return copyreg.dispatch_table[Batch](self)  # set in stored/pickles.py; subclasses too

    def __len__(self) -> int:
        return len(self._columns)

    def __iter__(self) -> Iterator[Encoding]:
        return (Encoding(self, row) for row in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Encoding: ...
    @overload
    def __getitem__(self, index: slice | list[int] | list[bool] | Array) -> "Batch": ...
    def __getitem__(self, index: Any) -> "Encoding | Batch":
        """An `Encoding` for an integer; a `Batch` for a slice, an index array or a mask.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["One", "Two", "Three"])
            >>> batch[1].tokens, batch[[2, 0]].texts
            (['Two'], ['Three', 'One'])
        """
        if is_integer(index):
            return Encoding(self, selection.check_row(int(index), len(self)))
        return Batch(selection.select(self._columns, index))

    def __repr__(self) -> str:
        rows = "pairs" if self._columns.tokens.sequences == 2 else "rows"
        return f"<Batch of {len(self)} {rows}, {len(self._columns.tokens.ids)} tokens>"

    def _repr_html_(self) -> str:
        from tokmap.display.tokens import batch_html

        return batch_html(self)

    # Callers get copies of the offsets. The kernels index memory with them unchecked, and a
    # read-only flag would not stop a tensor made by torch.from_numpy from changing them.
    @property
    def row_offsets(self) -> Array:
        """`(B + 1,)` int64: where each row's tokens start."""
        return read_only(self._row_offsets)

    @property
    def row_word_offsets(self) -> Array:
        """`(B + 1,)` int64: where each row's words start."""
        return read_only(self._row_word_offsets)

    @cached_property
    def _row_offsets(self) -> Array:
        return self._offsets.copy()

    @cached_property
    def _row_word_offsets(self) -> Array:
        return self._columns.words().row_offsets.copy()

    @cached_property
    def _lengths(self) -> Array:
        return self._columns.tokens.lengths.astype(np.int32)

    @property
    def lengths(self) -> Array:
        """`(B,)` int32: each row's tokens, padding included."""
        return read_only(self._lengths)

    @property
    def source_rows(self) -> Array:
        """`(B,)` int32: each row's index in the call that encoded it."""
        return read_only(self._columns.origins.source_rows)

    @property
    def word_spans(self) -> Array:
        """`(W, 2)` int32: each whole word's characters."""
        return read_only(self._columns.words().spans)

    @property
    def word_is_cut(self) -> Array:
        """`(W,)` bool: whether the row lacks some of the word's tokens, or a special one in it."""
        return read_only(self._columns.words().is_cut())

    @property
    def word_is_punctuation(self) -> Array:
        """`(W,)` bool: whether the word has no letter and no digit, as `,`, `$` and emoji have not.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> tok.encode_batch(["Yes, 42!"]).word_is_punctuation.tolist()
            [False, True, False, True]
        """
        return read_only(self._columns.word_is_punctuation)

    @property
    def word_token_offsets(self) -> Array:
        """`(W + 1,)` int64: where each word's positions start in `word_tokens`."""
        return read_only(self._columns.words().token_offsets)

    @property
    def word_tokens(self) -> Array:
        """The positions in its row of each word's tokens, int32."""
        return read_only(self._columns.words().tokens())

    @property
    def texts(self) -> list[str] | None:
        """Each row's whole first text. None only where `from_hf` was given no texts."""
        return self._strings[0]

    @property
    def pairs(self) -> list[str] | None:
        """Each row's whole second text, or None."""
        return self._strings[1]

    @cached_property
    def _strings(self) -> list[list[str] | None]:
        sources, found = self._columns.sources, list[list[str] | None]([None, None])
        for sequence, text_ids in enumerate(self._columns.origins.text_ids.T):
            if sources.has_texts:
                used, each = np.unique(text_ids, return_inverse=True)
                strings = list(map(sources.texts.__getitem__, used.tolist()))
                found[sequence] = list(map(strings.__getitem__, each.tolist()))
        return found

    @property
    def has_images(self) -> bool:
        """Whether some row has an image, whose tensors `model_inputs` then gives."""
        return images.has_images(self._columns)

    @property
    def nbytes(self) -> int:
        """The bytes of the columns computed so far, without the texts and the vocabulary."""
        return self._columns.nbytes

    def tokens(self, row: int) -> list[str]:
        """A row's tokens as the vocabulary writes them.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.tokens(0)
            ['Snow', 'board', 'ers', 'Ġsail']
        """
        return self._encoding(row).tokens

    def words(self, row: int) -> list[str]:
        """A row's words as the text writes them, or for a multiword token as they were listed.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.words(0)
            ['Snowboarders', 'sail']
        """
        return self._encoding(row).words

    def _encoding(self, row: int) -> Encoding:
        if not is_integer(row):
            raise InputTypeError(f"row must be one integer, not {row!r}")
        return self[row]

    @staticmethod
    def concat(batches: Iterable["Batch"]) -> "Batch":
        """The rows of these batches, which come from one tokenizer, as they are.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> tokmap.Batch.concat([tok.encode_batch(["One"]), tok.encode_batch(["Two"])]).texts
            ['One', 'Two']
        """
        parts = list_rows(batches, "batches")
        if not parts:
            raise InputError("concat needs at least one batch")
        for index, part in enumerate(parts):
            if not isinstance(part, Batch):
                raise InputTypeError(f"item {index} is of type {type(part).__name__}, not a Batch")
        return Batch(selection.concat([part._columns for part in parts]))

    def pad(
        self, length: int | None = None, *, side: Side | None = None, multiple_of: int | None = None
    ) -> "Batch":
        """Rows of one length, by default the longest. Any padding they have is replaced.

        `side` defaults to the side that is padded already or was last asked for, else to the
        tokenizer's.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Cats sleep", "Why"])
            >>> batch.pad(side="left").matrix("attention_mask").tolist()
            [[1, 1, 1], [0, 0, 1]]
        """
        return Batch(padding.pad(self._columns, length, side, multiple_of))

    def unpad(self) -> "Batch":
        """The rows without their padding.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> batch = tok.encode_batch(["The cat sleeps", "Why"], padding=True)
            >>> batch.lengths.tolist(), batch.unpad().lengths.tolist()
            ([3, 3], [3, 1])
        """
        return Batch(padding.unpad(self._columns))

    def truncate(
        self,
        max_length: int,
        *,
        truncation: Truncation = "longest_first",
        side: Side = "right",
        whole_words: bool = False,
    ) -> "Batch":
        """Rows of at most `max_length` tokens, with the template's special tokens kept.

        `truncation` is "longest_first", "only_first" or "only_second"; `side` is the end that
        goes. Padded rows stay padded. `whole_words` cuts earlier rather than inside a word.

        Notes:
            The ids are those of `tokenizers` 0.23, here and in `windows`. A row that cannot be made
            to fit is an error, and so with `whole_words` is a word longer than the room. A cut
            row's words run from the first to the last that has a token in it.

        Example:
            >>> tok = tokmap.load("distilbert/distilbert-base-uncased")
            >>> batch = tok.encode_batch(["Old snowboarders sail"])
            >>> batch.truncate(5).tokens(0)
            ['[CLS]', 'old', 'snow', '##board', '[SEP]']
            >>> batch.truncate(5, whole_words=True).tokens(0)
            ['[CLS]', 'old', '[SEP]']
        """
        return Batch(cutting.truncate(self._columns, max_length, truncation, side, whole_words))

    def windows(
        self,
        max_length: int,
        stride: int = 0,
        *,
        whole_words: bool = False,
        sequence: int | None = None,
    ) -> "Batch":
        """Unpadded windows over each row that overlap by `stride` tokens.

        It slides over that `sequence` of a pair, by default the last. `source_rows` says where
        each window came from. With `whole_words`, no window splits a word and the overlap is at
        most `stride`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["a b c d e"])
            >>> [window.words for window in batch.windows(3, stride=1)]
            [['a', 'b', 'c'], ['c', 'd', 'e']]
        """
        return Batch(cutting.windows(self._columns, max_length, stride, whole_words, sequence))

    def with_words(self, words: Any, pair_words: Any = None) -> "Batch":
        """The same tokens with other words, given as to `Tokenizer.encode_batch`.

        Notes:
            - A pattern's words are its matches that are not empty. Listed strings are found from
              left to right, and a missing or empty one raises `AlignmentError`. Spans must be in
              order, and neither empty nor overlapping.
            - A function is called at once on each text, or on each stretch between typed special
              tokens. All that it returns are words, so leave out spaces. The batch keeps the words
              and not the function.
            - A rule or a function holds for both texts of a pair, unless `pair_words` is given.
            - A word may have no token, and still counts. A typed special token ends the word before
              it, and is a word itself only with "tokenizer".
            - The words of a multiword token share its span. `word_ids`, `char_to_word` and
              `spread_labels` take the first of them.
            - List words before making windows, since each row that is given its own list gets its
              own copy of the text.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["I don't know."])
            >>> batch.with_words("whitespace").words(0)
            ['I', "don't", 'know.']
            >>> batch.with_words([["I", "do", "n't", "know", "."]]).words(0)
            ['I', 'do', "n't", 'know', '.']
        """
        return Batch(word_rules.with_words(self._columns, words, pair_words))

    def groups(
        self,
        by: "By | Any" = "word",
        *,
        rest: "Rest" = "drop",
        shared: "Shared" = "split",
        sequence: int | None = None,
        within: "Groups | str | None" = None,
        labels: Any = None,
    ) -> "Groups":
        """The groups of tokens that `pool` and `pool_attention` reduce; see `Groups`.

        Example:
            >>> tok = tokmap.load("distilbert/distilbert-base-uncased")
            >>> batch = tok.encode_batch(["Ada left. Bob slept."])
            >>> batch.groups("sentence", rest="keep").labels(0)
            ['[CLS]', 'Ada left.', 'Bob slept.', '[SEP]']
        """
        from tokmap.groups.groups import Groups

        return Groups(
            self, by, rest=rest, shared=shared, sequence=sequence, within=within, labels=labels
        )

    def find(
        self,
        strings: Any,
        *,
        occurrence: "Occurrence" = "only",
        missing: "IfMissing" = "error",
        whole_words: bool = True,
        sequence: int | None = None,
        within: "Groups | str | None" = None,
        rest: "Rest" = "drop",
    ) -> "Groups":
        """One group per string or compiled pattern, labelled by it, in the order given.

        Groups may overlap, and each has its tokens at full weight. In a cut row or a window, the
        occurrences that count are those that it holds at least part of.

        Args:
            strings: one list for all rows, or a list for each row.
            occurrence: the "only" one, so that a second is an error; the "first"; the "last";
                "all" as one group; or "each" as a group of its own, string by string and then in
                the order of the text.
            missing: where a row has no tokens of a string, an "error" or an "empty" group. A row
                that was cut inside a string is an error too, or keeps the tokens that it has.
            whole_words: a string must not start or end inside a run of letters and digits, except
                in scripts without spaces, nor inside a special token. Patterns match anywhere.
            sequence: 0 or 1 to search only that text of a pair.
            within: search only inside these groups of this batch, or the messages of this role, or
                a chat's "reasoning", "tool_call" or "answer".
            rest: what becomes of the other tokens, as in `Groups`.

        Notes:
            Occurrences of a string may overlap, and a pattern's are those of `finditer` that are
            not empty. For "each" in the order of the text throughout, give one pattern. Korean has
            spaces, so a noun before its particle needs `whole_words=False`.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> batch = tok.encode_batch(["The Eiffel Tower is tall"])
            >>> found = batch.find(["Eiffel Tower", "tall"])
            >>> found.spans.tolist(), found.positions("last").tolist()
            ([[[4, 16], [20, 24]]], [[4, 6]])
        """
        from tokmap.groups.groups import find

        return find(self, strings, occurrence, missing, whole_words, sequence, within, rest)

    def last_turn(self, role: str = "assistant") -> "Groups":
        """One group per row of a chat: its last message of this role, or else an empty group.

        "answer", "reasoning" and "tool_call" pick that part of the assistant's last turn.

        Example:
            >>> tok = tokmap.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> turns = zip(["user", "assistant"] * 2, ["Hi.", "Hello.", "Tea?", "Yes. Thanks."])
            >>> chat = tok.encode_chat([{"role": role, "content": text} for role, text in turns])
            >>> chat.groups("sentence", within=chat.last_turn()).labels(0)
            ['Yes.', 'Thanks.']
        """
        from tokmap.groups.groups import last_turn

        return last_turn(self, role)

    def regions(self, boxes: Any, *, image: int = 0, labels: Any = None) -> "Groups":
        """One group per box of an image. A token weighs the share of its patch that lies inside.

        Args:
            boxes: for each row, an `(n, 4)` array of left, top, right and bottom, in pixels of the
                image as it was given. Boxes may overlap.
            image: which of each row's images they lie in.
            labels: names for the boxes: one list, or a list for each row.

        Notes:
            A patch's box is cut to the image. A token that stands only for padding or for a line's
            end is no patch.

        Example:
            >>> tok = tokmap.load("HuggingFaceTB/SmolVLM-256M-Instruct")
            >>> picture, whole = np.zeros((80, 160, 3), np.uint8), {"do_image_splitting": False}
            >>> batch = tok.encode_batch(["<image>What?"], images=[[picture]], image_options=whole)
            >>> corner = batch.regions([[[0, 0, 30, 10]]])  # a patch has 20 by 10 pixels
            >>> corner.matrix("sum")[corner.matrix("sum") > 0].tolist()
            [1.0, 0.5]
        """
        from tokmap.groups.groups import regions

        return regions(self, boxes, image, labels)

    def matrix(self, column: str) -> Array:
        """A per-token column, by name, as a read-only `(B, T)` or `(B, T, 2)` view.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> batch = tok.encode_batch(["Snowboarders sail", "Why?"], padding=True)
            >>> batch.matrix("word_ids").tolist()
            [[0, 0, 0, 1], [0, 1, -1, -1]]
        """
        name = check_choice("column", column, token_columns.MATRIX_NAMES)
        shape = token_columns.matrix_shape(self._columns.tokens)
        values: Array = getattr(self, name)
        return values.reshape(*shape, *values.shape[1:])

    def model_inputs(
        self,
        tensors: Literal["np", "pt"] = "np",
        *,
        token_type_ids: bool | None = None,
        position_ids: bool | None = None,
    ) -> dict[str, Any]:
        """A model's keyword arguments as `(B, T)` int64 NumPy arrays ("np") or tensors ("pt").

        Type ids join by default only where transformers' own tokenizer would give them.
        Left-padded rows need `position_ids`: True for GPT-2's kind, False for RoBERTa's.
        A batch with images adds its processor's tensors, under the processor's names.

        Notes:
            For a name or a file, type ids are left out while all are 0, and a lone `tokenizer.json`
            gives them only if it has `[SEP]`. Other models misread them: GPT-2 embeds them, and
            Gemma 3 takes type 1 for an image. Pass `token_type_ids` to decide yourself.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> tok.encode_batch(["Hello world"]).model_inputs("pt")
            {'input_ids': tensor([[15496,   995]]), 'attention_mask': tensor([[1, 1]])}
        """
        return token_columns.model_inputs(self._columns, tensors, token_type_ids, position_ids)

    def to_frame(self, level: Literal["token", "word"] = "token", **values: Any) -> "DataFrame":
        """A pandas table with a line per "token", padding aside, or per "word". Needs `[pandas]`.

        Each keyword adds a column from an array or tensor: `(B, T)` or packed `(N,)` for tokens,
        `(B, G)` or packed `(W,)` for words, or from a list of each row's values.

        Notes:
            Both tables have `row`, `source_row`, `word`, `sequence`, `start` and `end`, and join on
            `row` and `word`. Tokens add `position`, `token`, `id` and `special`. Words add `text`,
            `n_tokens`, `is_cut` and `is_punctuation`. Values for words must be those of the default
            `groups()`. For other groups, use `Groups.to_frame`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.to_frame("word", score=np.array([[0.5, 2.0]]))[["text", "n_tokens", "score"]]
                       text  n_tokens  score
            0  Snowboarders         3    0.5
            1          sail         1    2.0
        """
        from tokmap.display.frames import to_frame

        return to_frame(self, level, values)

    def save(self, path: PathLike, *, compact: bool = False) -> None:
        """Write one Arrow IPC file at exactly this path, replacing any old one atomically.

        A `compact` file is several times smaller, and `load` gives the same columns. Its rows are
        decoded when they are read, and other libraries cannot read its spans and words.

        Notes:
            - A compact file's rows are compressed in blocks of about 25,000 tokens. `len`,
              `lengths`, indexing, iteration, `tokens` and `words` decode only the blocks that they
              need. Anything else decodes all rows and keeps them.
            - A cut row or a window stores its whole text, once for all the windows of that text. So
              it may take more than 20 bytes a token. Pickles of windows hold the text compressed,
              and share one copy again when loaded.

        Example:
            >>> tok = tokmap.load("distilbert/distilgpt2")
            >>> tok.encode_batch(["The old man.", "Time flies."]).save("two.arrow", compact=True)
            >>> tokmap.Batch.load("two.arrow")[1].words
            ['Time', 'flies', '.']
        """
        files.check_compact(compact)
        files.write_table(files.table_to_write(self._columns, compact), check_path("path", path))

    @staticmethod
    def load(path: PathLike) -> "Batch":
        """Map a saved batch into memory. A cut, altered or foreign file is refused.

        Notes:
            The columns of a default file are read-only pages of it. Copy one before changing it
            through `torch.from_numpy`, and replace the file by `save` or a rename, never by writing
            into it. Windows cannot replace a mapped file, so there save to another path. A file of
            a newer format is refused.

        Example:
            >>> tokmap.load("distilbert/distilgpt2").encode_batch(["Time flies."]).save("one.arrow")
            >>> tokmap.Batch.load("one.arrow").words(0)
            ['Time', 'flies', '.']
        """
        return batch_of(files.open_sealed(check_path("path", path)))

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with a row for each row, which shares the columns' memory.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Hello world"])
            >>> batch.to_arrow().select(["text", "ids"]).to_pylist()
            [{'text': 'Hello world', 'ids': [15496, 995]}]
        """
        return tables.to_table(self._columns)

    @staticmethod
    def from_arrow(table: Any) -> "Batch":
        """The batch of a table from `to_arrow`, whose rows may have been selected or joined.

        Notes:
            Columns that you added are ignored. The vocabulary is in the schema's metadata, which
            Polars and `datasets` drop, so put it back with `table.replace_schema_metadata`. Of the
            windows of one text only the first row holds the text, so keep that row.

        Example:
            >>> table = tokmap.load("distilbert/distilgpt2").encode_batch(["One", "Two"]).to_arrow()
            >>> tokmap.Batch.from_arrow(table.slice(1)).texts
            ['Two']
        """
        return Batch(tables.from_table(table))

    def token_to_word(self, rows: ArrayLike, tokens: ArrayLike) -> Array:
        """Each token's first word, as in `row_word_ids`. Like all queries, it broadcasts.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.token_to_word(0, [0, 1, 2, 3]).tolist()  # Snow board ers sail
            [0, 0, 0, 1]
        """
        return queries.token_to_word(self._columns, rows, tokens)

    def token_to_chars(self, rows: ArrayLike, tokens: ArrayLike) -> Array:
        """Each token's character span, `(..., 2)`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.token_to_chars(0, [1, 3]).tolist()  # board, sail
            [[4, 9], [13, 17]]
        """
        return queries.token_to_chars(self._columns, rows, tokens)

    def word_to_tokens(self, rows: ArrayLike, words: ArrayLike) -> Array:
        """Each word's half-open positions, `(..., 2)`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.word_to_tokens(0, [0, 1]).tolist()
            [[0, 3], [3, 4]]
        """
        return queries.word_to_tokens(self._columns, rows, words)

    def word_to_chars(self, rows: ArrayLike, words: ArrayLike) -> Array:
        """Each whole word's character span, `(..., 2)`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.word_to_chars(0, [0, 1]).tolist()
            [[0, 12], [13, 17]]
        """
        return queries.word_to_chars(self._columns, rows, words)

    def char_to_token(
        self,
        rows: ArrayLike,
        chars: ArrayLike,
        *,
        sequence: ArrayLike | None = None,
        unit: Unit = "char",
        missing: Missing = "none",
    ) -> Array:
        """The first token that covers each character, or each byte with `unit="byte"`.

        Where the row has none, `missing` gives -1 ("none"), the "next" token or the "nearest",
        which is the next one on a tie.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.char_to_token(0, [4, 12]).tolist()  # the b, and the space
            [1, -1]
            >>> batch.char_to_token(0, [4, 12], missing="next").tolist()
            [1, 3]
        """
        return queries.char_to_token(self._columns, rows, chars, sequence, unit, missing)

    def char_to_word(
        self, rows: ArrayLike, chars: ArrayLike, *, sequence: ArrayLike | None = None
    ) -> Array:
        """The row's word that holds each character.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.char_to_word(0, [4, 12, 13]).tolist()  # the b, the space and the s
            [0, -1, 1]
        """
        return queries.char_to_word(self._columns, rows, chars, sequence)

    def span_to_tokens(
        self,
        rows: ArrayLike,
        spans: ArrayLike,
        *,
        sequence: ArrayLike | None = None,
        partial: bool = False,
    ) -> Array:
        """The half-open positions of the tokens that overlap each `(..., 2)` character span.

        (-1, -1) if some of them were cut from the row, unless `partial`.

        Example:
            >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
            >>> batch.span_to_tokens(0, [4, 12]).tolist()  # boarders
            [1, 3]
        """
        return queries.span_to_tokens(self._columns, rows, spans, sequence, partial)


def batch_of(
    file: files.SealedFile, first_row: int | None = None, last: LastBlock | None = None
) -> Batch:
    """A corpus numbers `source_rows` from `first_row`, and its shards share `last`."""
    if tables.is_compact(file.metadata):
        return CompactBatch(Blocks(file), first_row, [] if last is None else last)
    with tables.faults_of(file.path):
        table = file.table()
    columns = tables.from_table(table, str(file.path))
    return Batch(_numbered(columns, np.arange(len(table)), first_row))


def _numbered(columns: Columns, rows: Array, first_row: int | None) -> Columns:
    if first_row is None:
        return columns
    source_rows = (rows + first_row).astype(np.int32)
    return replace(columns, origins=replace(columns.origins, source_rows=source_rows))


class CompactBatch(Batch):
    """Indexing and iterating decode blocks. Whatever needs all the rows decodes and keeps them."""

    def __init__(self, blocks: Blocks, first_row: int | None, last: LastBlock) -> None:
        self._blocks, self._first_row, self._last = blocks, first_row, last
        self._whole: Columns | None = None

    def _decode(self, rows: Array) -> Columns:
        return _numbered(self._blocks.read(rows), rows, self._first_row)

    def _block_of(self, row: int) -> tuple[int, Batch]:
        """The first row of this row's block, and all its rows."""
        for blocks, start, batch in self._last[:]:
            if blocks is self._blocks and start <= row < start + len(batch):
                return start, batch
        block = rows_of(self._blocks.starts, row)
        start, stop = self._blocks.starts[block : block + 2].tolist()
        batch = Batch(self._decode(np.arange(start, stop)))
        self._last[:] = [(self._blocks, start, batch)]
        return start, batch

    # Not a cached_property, whose lock in Python 3.11 lets only one file be decoded at a time.
    @property
    def _columns(self) -> Columns:  # type: ignore[override]
        if self._whole is None:
            self._whole = self._decode(np.arange(len(self)))
        return self._whole

    @property
    def _offsets(self) -> Array:  # type: ignore[override]
        return self._columns.tokens.row_offsets

    @cached_property
    def _lengths(self) -> Array:
        return self._blocks.lengths.copy()

    @property
    def nbytes(self) -> int:
        return 0 if self._whole is None else self._whole.nbytes

    def __len__(self) -> int:
        return len(self._blocks.lengths)

    def __repr__(self) -> str:
        rows = "pairs" if self._blocks.contents.sequences == 2 else "rows"
        return f"<Batch of {len(self)} {rows}, {self._lengths.sum(dtype=np.int64)} tokens>"

    def __iter__(self) -> Iterator[Encoding]:
        for start, stop in pairwise(np.unique(self._blocks.starts).tolist()):
            yield from self[start:stop]

    def __getitem__(self, index: Any) -> Any:
        if self._whole is not None:
            return super().__getitem__(index)
        if is_integer(index):
            row = selection.check_row(int(index), len(self))
            start, block = self._block_of(row)
            return block[row - start]
        rows = np.asarray(selection.check_rows(index, len(self)), np.int64)
        if len(np.unique(rows_of(self._blocks.starts, rows))) != 1:
            return Batch(self._decode(rows))
        start, block = self._block_of(rows[0])
        return block[rows - start]
