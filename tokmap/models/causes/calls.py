"""The public calls that ask what mattered. They import torch and transformers only when called."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from tokmap.batch.batch import Batch
from tokmap.groups.groups import Groups
from tokmap.models.options import Kind, Setting, using

if TYPE_CHECKING:
    from torch import Tensor

Each = int | Sequence[int] | Literal["together"] | None
# Some tokens; or for a classifier a label's name or index, or one for each row.
Explained = Groups | str | int | Sequence[str | int]
Against = str | int | Sequence[str | int] | None


@contextmanager
def edit_attention(
    model: Any,
    keys: Groups | None,
    queries: Groups | None = None,
    *,
    factor: float = 0.0,
    layers: int | Sequence[int] | None = None,
    heads: int | Sequence[int] | Sequence[tuple[int, int]] | None = None,
    renormalize: bool = True,
    kind: Kind | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Within this block, multiply the attention from `queries` to `keys` by `factor`.

    It holds in every pass: tokmap's own calls, your own pass, and `generate()` with its cache. A
    pass must be over the groups' rows, or over rows that go on from them. Blocks nest, and their
    factors multiply. Every token of a group is taken, whatever its weight.

    Args:
        keys: None is every key. It multiplies the heads' output at `queries`, which must then be
            given, so a factor of 0 switches the heads off there.
        queries: at their own positions, so a prediction needs `predicting()`. None is every
            position outside `keys`, generated ones too.
        layers, heads: all, an index or a list. `heads` may instead list `(layer, head)` pairs.
        renormalize: add ln `factor` to the scores, so that the other keys take up the difference.
            False multiplies the weights after the softmax. A query with no key left gives zeros.
        kind: for an encoder-decoder, "encoder", "decoder" or "cross". By default it is "cross" if
            the ids of the queries and the keys differ, and else "encoder".
        inputs: needed where `read_attention` needs them, to find out how the model works.

    Example:
        >>> name = "distilbert/distilgpt2"
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
        >>> text = "Ada gave the key to Bob. The key is now with Bob"
        >>> batch = tokmap.load(name).encode_batch([text], add_bos=True)
        >>> first, last = (batch.find(["Bob"], occurrence=each) for each in ("first", "last"))
        >>> before = tokmap.score(model, last, correction=False)["surprisal"]
        >>> with tokmap.edit_attention(model, first):
        ...     after = tokmap.score(model, last, correction=False)["surprisal"]
        >>> bool(after > before + 3)
        True
    """
    with using(model) as ready:
        from tokmap.models.causes.editing import batch_edit, links_of
        from tokmap.models.run.watching import Block, opened

        links = links_of(keys, queries)
        edit = batch_edit(ready, *links, factor, layers, heads, renormalize, kind, inputs)
        with opened(Block(ready, True, edit)):
            yield


def knock_out(
    model: Any,
    target: Explained,
    keys: Groups | None,
    queries: Groups | None = None,
    *,
    layers: Each = None,
    heads: Each = None,
    span: int = 1,
    method: Literal["exact", "gradient"] = "exact",
    against: Against = None,
    renormalize: bool = True,
    kind: Kind | None = None,
    source: Batch | None = None,
    inputs: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
) -> "Tensor":
    """How far the target falls, in nats, without each link of attention: `(B, L, H, Gq, Gk)`.

    Each value is the fall under `edit_attention` with `factor=0` for that one layer, head, group of
    queries and group of keys. Positive means that the link helped.

    Args:
        target: groups, for the plain log-probability of all their tokens in a row. A group that was
            truncated or has an unknown token is an error. For a sequence classifier, a label's name
            or index, or one for each row.
        keys, queries, renormalize: as for `edit_attention`. None leaves an axis of length 1.
        layers, heads: each in turn, or only those of an index or a list. "together" edits all at
            once, and leaves an axis of length 1.
        span: edit this many layers at once, centred on each.
        method: "gradient" gives the target's derivative in each factor, at 1, for all links from
            one backward pass. With `renormalize=False` that is attention times gradient.
        against: a token id or a word, or one for each row; or another label. Its log-probability
            at the target's first position is subtracted: for one token, a logit difference. A word
            gets the target's leading space, and a closing mark or a line break is taken as it is
            typed. Where the target's space is a token of its own, a digit is read after that.
        kind: for an encoder-decoder, whose `source` is what the encoder reads. It is needed only
            where `keys` or `queries` is None and the first kind that fits, of "encoder", "decoder"
            and "cross", is not the one that you mean.
        inputs, max_tokens: as for `read_attention`.

    Returns:
        A float32 tensor on the model's device. It is 0 where a group has no tokens.

    Example:
        >>> name = "distilbert/distilgpt2"
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
        >>> text = "When Mary and John went to the store, John gave a drink to Mary"
        >>> batch = tokmap.load(name).encode_batch([text], add_bos=True)
        >>> answer = batch.find(["Mary"], occurrence="last")
        >>> falls = tokmap.knock_out(model, answer, None, answer.predicting(), against="John")
        >>> falls.shape  # each head, switched off where the answer is predicted
        torch.Size([1, 6, 12, 1, 1])
    """
    with using(model) as ready:
        from tokmap.models.causes.editing import links_of
        from tokmap.models.causes.knockout import Knockout

        setting = Setting(target, against, source, inputs, max_tokens)
        knockout = Knockout(ready, setting, *links_of(keys, queries), kind, renormalize)
        return knockout.run(layers, heads, span, method)


def attribute(
    model: Any,
    target: Explained,
    sources: Groups,
    *,
    method: Literal["auto", "each", "sample", "gradient"] = "auto",
    removal: Literal["hide", "mask", "delete"] = "hide",
    samples: int | None = None,
    seed: int = 0,
    against: Against = None,
    source: Batch | None = None,
    inputs: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
) -> "Tensor":
    """How far each target group falls, in nats, without each source: `(B, Gt, Gs)`.

    Positive means that the source helped. A source after a causal target is 0, and so is one that
    holds the target's own tokens. A causal row's first token is never removed.

    Args:
        target, against, source: as for `knock_out`, but each of the target's groups has values of
            its own. An encoder-decoder's sources are groups of what its encoder reads.
        method: "each" is exact: the fall when that source alone is removed. "sample" is a linear
            fit over random halves of the sources, which also credits a source that has a duplicate.
            "gradient" is the derivative in the source's factor, with a backward pass for each
            target group. "auto" is defined below.
        removal: with "hide", the positions after the row's last source cannot see it. With "mask",
            no position outside it can. "delete" takes its tokens out of the row. Where hiding has
            no meaning or would leak, it becomes masking or deleting, as below.
        samples, seed: the number of random halves for "sample", by default twice the sources and
            32 at least, and their seed.
        inputs, max_tokens: as for `read_attention`.

    Returns:
        A float32 tensor on the model's device. It is 0 where a group has no tokens.

    Notes:
        - "auto" adds 0.4 of the fall when the source alone is removed, 0.4 of its Shapley value
          among the row's four best sources, and 0.2 of the rise when it alone is left. The fall
          stands in for the Shapley value of any other source, and for a measure that would delete
          the target. Nothing is drawn at random.
        - With more than 16 to 28 sources, the mean of three gradients chooses 12 to 24 of them to
          measure, and is the value of the others. Several targets share those gradients. Where
          there are none, as under "delete" or with quantized activations, all are measured.
        - "hide" becomes "mask" in an encoder, and in a row with a target before its last source.
        - It becomes "delete" in a model that mixes tokens outside attention, and for a target that
          is predicted at a token of a source, which `method="gradient"` refuses. Such a target
          stays masked if it is among the sources too, unless the source before it is a word or a
          token, or holds all the positions that predict it.
        - Under deletion, "sample" fits a target on the halves that keep it, and refuses a target
          that has tokens in several sources.

    Example:
        >>> name = "distilbert/distilgpt2"
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
        >>> context = "It was late. The key was under the piano. Bob slept."
        >>> text = f"{context} Ada found the key under the piano"
        >>> batch = tokmap.load(name).encode_batch([text], add_bos=True)
        >>> answer = batch.find(["piano"], occurrence="last")
        >>> sources = batch.groups("sentence", within=batch.find([context]))
        >>> nats = tokmap.attribute(model, answer, sources)
        >>> sources.labels(0)[nats[0, 0].argmax()]
        'The key was under the piano.'
    """
    with using(model) as ready:
        from tokmap.models.causes.attribution import attribute

        setting = Setting(target, against, source, inputs, max_tokens)
        return attribute(ready, setting, sources, method, removal, samples, seed)


def faithfulness(
    model: Any,
    target: Explained,
    sources: Groups,
    scores: Any,
    *,
    top: Sequence[int] = (1, 3),
    samples: int = 32,
    seed: int = 0,
    against: Against = None,
    source: Batch | None = None,
    inputs: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
) -> "dict[str, Tensor]":
    """Judge any `(B, Gt, Gs)` scores of the sources by really deleting text.

    Args:
        target, sources, against, source, inputs, max_tokens: as for `attribute`. Sources after a
            causal target, and those that hold its tokens, are not deleted for it.
        top: the numbers of best sources to delete.
        samples, seed: the number of random halves of the sources to delete, and their seed.

    Returns:
        "drop", `(B, Gt, len(top))`: the target's fall in nats without its best sources. And
        "correlation", `(B, Gt)`: Spearman's, over the halves, between the kept sources' summed
        scores and the log-probability, which is the linear datamodeling score. Both are NaN for a
        target without sources, and the correlation also where the scores are all 0.

    Example:
        >>> name = "distilbert/distilgpt2"
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
        >>> context = "It was late. The key was under the piano. Bob slept."
        >>> text = f"{context} Ada found the key under the piano"
        >>> batch = tokmap.load(name).encode_batch([text], add_bos=True)
        >>> answer = batch.find(["piano"], occurrence="last")
        >>> sources = batch.groups("sentence", within=batch.find([context]))
        >>> judged = tokmap.faithfulness(model, answer, sources, np.array([[[0, 1, 0]]]), top=[1])
        >>> bool(judged["drop"] > 3), bool(judged["correlation"] > 0.8)
        (True, True)
    """
    with using(model) as ready:
        from tokmap.models.causes.attribution import faithfulness

        setting = Setting(target, against, source, inputs, max_tokens)
        return faithfulness(ready, setting, sources, scores, top, samples, seed)
