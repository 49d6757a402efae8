"""`attend`: pooled attention from queries and keys, for any model."""

from numbers import Real
from typing import Any, cast

from tokmap._arguments import check_choice
from tokmap._arrays import Values, describe, find_library, float_library, is_like, library_of
from tokmap._errors import InputError, InputTypeError
from tokmap.attention.blocks import run_blocks
from tokmap.attention.masks import Band
from tokmap.attention.pooling import Axis, BlockPooling
from tokmap.attention.scores import Scores
from tokmap.batch.batch import Batch
from tokmap.groups.groups import Groups, as_groups
from tokmap.pooling.checks import check_tokens
from tokmap.pooling.layout import Layout
from tokmap.pooling.operation import Reducer
from tokmap.pooling.pool import REDUCERS


def attend(
    q: Values,
    k: Values,
    groups: Groups | Batch,
    key_groups: Groups | Batch | None = None,
    *,
    causal: bool,
    scale: float | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    query: Reducer = "mean",
    key: Reducer = "sum",
) -> Values:
    """Attention between groups, `(B, H, Gq, Gk)`, without ever holding that between all tokens.

    Args:
        q, k: `(B, H, Tq, D)` and `(B, H or fewer, Tk, D)`, after any rotation.
        groups, key_groups, query, key: as for `pool_attention`. Padding is always masked.
        causal: whether a query sees only the keys up to its own position.
        scale: what the products are multiplied by; by default 1/√D.
        mask: booleans that broadcast to `(B, H, Tq, Tk)`, True to attend. A query that may see no
            key attends to nothing.
        bias: numbers that broadcast likewise, added to the scores after scale and cap.
        softcap: c, to replace each score s with `c * tanh(s / c)`.

    Returns:
        float32, or float64 for such input, in the library and on the device of `q`.

    Example:
        >>> batch = tokmap.load("distilbert/distilgpt2").encode_batch(["Snowboarders sail"])
        >>> q = k = np.zeros((1, 1, 4, 64))  # equal scores for Snow board ers sail
        >>> tokmap.attend(q, k, batch, causal=True).round(2).tolist()
        [[[[1.0, 0.0], [0.75, 0.25]]]]
    """
    library, queries = float_library("q", q), as_groups(groups)
    keys = queries if key_groups is None else as_groups(key_groups, "key_groups")
    shape = _check_shapes(q, k, queries, keys, causal)
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None and not (
            isinstance(number, Real) and (float(number) > 0 or name == "scale")
        ):
            raise InputError(f"{name} must be a positive number or None, not {number!r}")

    masks = [] if mask is None else [_broadcasting("mask", mask, shape, q)]
    biases = [] if bias is None else [_broadcasting("bias", bias, shape, q)]
    if keys._batch._columns.tokens.has_padding:
        masks.append(
            library.from_numpy(keys._batch.matrix("attention_mask")[:, None, None] != 0, q)
        )
    scale = cast(Any, q).shape[3] ** -0.5 if scale is None else float(scale)
    may_be_blind = mask is not None or bias is not None
    band = Band.causal(shape[2]) if causal else None
    scores = Scores(q, k, scale, band, masks, biases, softcap, None, may_be_blind)
    pooling = BlockPooling(
        Axis(queries._plan, check_choice("query", query, REDUCERS)),
        Axis(keys._plan, check_choice("key", key, REDUCERS)),
    )
    if library.name == "torch":
        from tokmap.attention.tensors import pool_scores

        pool_scores(scores, pooling)
    else:
        run_blocks(scores, pooling, on_cpu=library.name == "numpy")
    result = pooling.result
    for has_tokens in (queries.mask[:, None, :, None], keys.mask[:, None, None]):
        result = library.fill_where(result, ..., library.from_numpy(~has_tokens, q), 0)
    return cast(Values, result)


def _check_shapes(q: Any, k: Any, queries: Groups, keys: Groups, causal: bool) -> tuple[int, ...]:
    """Returns (B, H, Tq, Tk)."""
    float_library("k", k)
    fits = q.ndim == k.ndim == 4 and 0 not in (q.shape[3], k.shape[1])
    if not (
        fits and q.shape[1] % k.shape[1] == 0 and is_like(k, q, (len(q), *k.shape[1:3], q.shape[3]))
    ):
        raise InputError(
            "q must be (B, H, Tq, D), and k a like array (B, H or a divisor of it, Tk, D), "
            f"but q is {describe(q)} and k is {describe(k)}"
        )
    check_tokens("q", q.shape, 2, queries._plan, Layout(0))
    check_tokens("k", k.shape, 2, keys._plan, Layout(0), "key_groups")
    if causal and q.shape[2] != k.shape[2]:
        raise InputError(
            f"causal=True needs a key for each query, but there are {q.shape[2]} queries and "
            f"{k.shape[2]} keys: say what each may see with mask="
        )
    return *q.shape[:3], k.shape[2]


def _broadcasting(name: str, array: Any, shape: tuple[int, ...], q: Any) -> Any:
    if find_library(array) is not (library := library_of(q)):
        raise InputTypeError(f"{name} must be an array of q's library, not {type(array).__name__}")
    if library.name == "torch" and array.device != q.device:
        raise InputError(f"{name} is on {array.device}, but q is on {q.device}")
    if (library.dtype_name(array) == "bool") != (name == "mask"):
        raise InputTypeError(
            f"{name} is {describe(array)}, but mask takes booleans and bias numbers to add"
        )
    sizes = (1,) * (4 - array.ndim) + tuple(array.shape)
    # Three axes could be (B, Tq, Tk) or (H, Tq, Tk), and broadcasting would choose in silence.
    is_ambiguous = array.ndim == 3 and sizes[1] > 1 and shape[0] == shape[1]
    if (
        len(sizes) > 4
        or is_ambiguous
        or any(s not in (1, n) for s, n in zip(sizes, shape, strict=True))
    ):
        raise InputError(
            f"{name} has shape {tuple(array.shape)}: give it four axes, each of size 1 or as in "
            f"(rows, heads, queries, keys), which is {shape}"
        )
    return array.reshape(sizes)
