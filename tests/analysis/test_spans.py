import json
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests import strategies
from tests.analysis import plain_spans
from tests.support import HUB_TOKENIZERS, data_path, model, reference

BIO = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BIOES = [*BIO, "E-PER", "S-PER", "E-LOC", "S-LOC"]
TEXTS = ["Ada Lovelace left Denver's airport for Ouagadougou today", "", "in Rome"]
SPANS = [[(0, 12, "PER"), (18, 24, "LOC"), (39, 50, "LOC")], [], [(3, 7, "LOC")]]


@st.composite
def cases(draw):
    """Texts, their whole rows, shuffled windows of those, the texts' sequence and a generator."""
    tok = reference(draw(st.sampled_from(["bert", "roberta", "gpt2", "phi3", "albert"])))
    texts = draw(st.lists(strategies.texts, min_size=1, max_size=3))
    sequences, sequence = [texts], 0
    if draw(st.booleans()):
        sequence = draw(st.integers(0, 1))
        sequences.insert(1 - sequence, ["who?"] * len(texts))
    whole = tok.encode_batch(*sequences, trim_spans=draw(st.booleans()))
    windows = whole.windows(12, draw(st.integers(0, 4)), sequence=sequence)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    if len(windows) > len(whole):
        windows = windows[random.permutation(len(windows))]
    if side := draw(st.sampled_from([None, "left", "right"])):
        windows = windows.pad(side=side)
    return texts, whole, windows, sequence, random


def by_row(values, batch):
    return np.split(values, batch.row_offsets[1:-1])


def without_scores(found):
    return [[each[:-1] for each in row] for row in found]


def scores(found):
    return [each[-1] for row in found for each in row]


def logits_for(spans, batch, names=BIO, **options):
    labels = tokmap.label_spans(spans, batch, label_names=names, ignore_index=0, **options)
    return 9 * np.eye(len(names), dtype=np.float32)[np.concatenate(list(labels))]


def xquad(language):
    articles = json.loads(data_path(f"qa/xquad.{language}.json").read_text("utf-8"))["data"]
    return [each for article in articles for each in article["paragraphs"]]


@given(cases(), st.sampled_from(["bio", "bioes"]))
def test_labels_by_definition(case, scheme):
    texts, whole, windows, sequence, random = case
    spans = []
    for text in texts:
        edges = np.unique(random.integers(0, len(text) + 1, 6)).tolist()
        pieces = zip(edges, edges[1:], random.choice(["PER", "LOC"], 6), strict=False)
        spans.append([each for each in pieces if random.random() < 0.7][::-1])
    expected, lost = zip(
        *(
            plain_spans.labels(*each, sequence, scheme)
            for each in zip(texts, spans, whole, strict=True)
        ),
        strict=True,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = tokmap.label_spans(spans, whole, scheme=scheme, sequence=sequence)
        assert [int(str(each.message).split()[0]) for each in caught] == [sum(lost)] * any(lost)
        cut = tokmap.label_spans(spans, windows, scheme=scheme, sequence=sequence)
    assert [row.tolist() for row in found] == list(expected)

    # A window knows only the characters of the token before its own: not that it went to another
    # span, nor that it is a typed special token, which has no label.
    for text, row in zip(spans, whole, strict=True):
        for at in np.flatnonzero(row.sequence_ids == sequence):
            start, end = row.char_spans[at]
            if sum(span[0] < end and start < span[1] for span in text) + row.special_mask[at] > 1:
                return
    numbers = {label: i for i, label in enumerate([-100, *BIOES])}
    packed = np.array([numbers[label] for row in cut for label in row], float)
    # The mean shows it if two windows differ on a token.
    stitched = tokmap.stitch(packed, windows, policy="mean")[0]
    assert stitched.tolist() == [numbers[label] for row in expected for label in row]


def test_a_window_after_a_typed_special_token_starts_inside_the_span_that_holds_it():
    windows = reference("roberta").encode_batch(["a<s>b c"], add_special_tokens=False).windows(2, 0)
    labels = tokmap.label_spans([[(1, 7, "PER")]], windows)
    assert labels.tolist() == [["O", -100], ["I-PER", "I-PER"]]


@given(cases(), st.sampled_from(["first", "own"]), st.integers(2, 20), st.sampled_from("fd"))
def test_entities_by_definition(case, inner, count, dtype):
    texts, _, windows, sequence, random = case
    names = random.permutation([*BIOES, *["O"] * 6, *["I-PER"] * 5])[:count].tolist()
    logits = random.normal(size=(len(windows.ids), count)).round(1).astype(dtype)
    stitched, whole = tokmap.stitch(logits, windows, policy="max_context")
    expected = [
        plain_spans.entities(*each, sequence, names, inner)
        for each in zip(texts, by_row(stitched, whole), whole, strict=True)
    ]
    found = tokmap.decode_spans(logits, windows, names, inner=inner, sequence=sequence)
    assert without_scores(found) == without_scores(expected)
    assert scores(found) == pytest.approx(scores(expected), rel=1e-5)


@given(cases(), st.integers(1, 9), st.sampled_from([1, 2, 5, 1000]), st.sampled_from("fd"))
def test_answers_by_definition(case, longest, top_k, dtype):
    texts, _, windows, sequence, random = case
    starts, ends = random.choice([-np.inf, *range(-5, 5)], (2, len(windows.ids))).astype(dtype)
    rows = list(zip(windows, by_row(starts, windows), by_row(ends, windows), strict=True))
    found = tokmap.best_spans(
        starts, ends, windows, max_span_tokens=longest, top_k=top_k, sequence=sequence
    )
    for index, (text, answers) in enumerate(zip(texts, found, strict=True)):
        own = [rows[row] for row in np.flatnonzero(windows.source_rows == index)]
        assert answers == plain_spans.answers(text, own, sequence, longest)[:top_k]


@pytest.mark.slow
@pytest.mark.parametrize(("inner", "strategy"), [("own", "simple"), ("first", "first")])
def test_entities_are_the_pipelines(inner, strategy):
    transformers, name = pytest.importorskip("transformers"), "dslim/bert-base-NER"
    tagger = model(name, "AutoModelForTokenClassification").requires_grad_(False)
    texts = [each["qas"][0]["question"] for each in xquad("en")[::24]]
    texts += ["Zbigniew Brzezinski left Denver's airport for São Paulo, not for Ouagadougou."]
    live = transformers.AutoTokenizer.from_pretrained(name)
    pipeline = transformers.pipeline("ner", tagger, tokenizer=live, aggregation_strategy=strategy)
    expected = [
        [(each["start"], each["end"], each["entity_group"], each["score"]) for each in row]
        for row in pipeline(texts, batch_size=len(texts))
    ]
    batch = tokmap.load(live).encode_batch(texts, padding=True)
    logits = tagger(**batch.model_inputs("pt")).logits
    found = tokmap.decode_spans(logits, batch, tagger.config.id2label, inner=inner)
    assert without_scores(found) == without_scores(expected)
    assert scores(found) == pytest.approx(scores(expected), abs=1e-4)
    assert (25, 31, "LOC") in without_scores(found)[-1]


@pytest.mark.slow
def test_a_readers_answers_are_those_of_a_brute_force_search():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    reader = model(name, "AutoModelForQuestionAnswering").requires_grad_(False)
    paragraphs = [each for each in xquad("en") if len(each["context"]) < 550][::12]
    contexts, asked = [p["context"] for p in paragraphs], [p["qas"][0] for p in paragraphs]
    pairs = tokmap.load(name).encode_batch([qa["question"] for qa in asked], contexts)
    windows = pairs.windows(96, 24).pad()
    out = reader(**windows.model_inputs("pt", token_type_ids=False))
    found = tokmap.best_spans(out.start_logits, out.end_logits, windows, top_k=5)
    rows, right = list(zip(windows, out.start_logits, out.end_logits, strict=True)), 0
    for index, (context, qa, answers) in enumerate(zip(contexts, asked, found, strict=True)):
        own = [rows[row] for row in np.flatnonzero(windows.source_rows == index)]
        assert answers == plain_spans.answers(context, own, 1, 30)[:5]
        right += context[slice(*answers[0][:2])] == qa["answers"][0]["text"]
    assert len(windows) > len(pairs)
    assert right > len(asked) / 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "language"), [("roberta", "en"), ("mbert", "zh")])
def test_gold_answers_come_back_from_their_labels(name, language):
    asked = [(each["context"], each["qas"][0]) for each in xquad(language)]
    pairs = reference(name).encode_batch([qa["question"] for _, qa in asked], [c for c, _ in asked])
    gold = [qa["answers"][0] for _, qa in asked]
    spans = np.array([(a["answer_start"], a["answer_start"] + len(a["text"])) for a in gold])
    rows = np.arange(len(pairs))
    first, stop = pairs.span_to_tokens(rows, spans, sequence=1).T
    starts, ends = (
        pairs.token_to_chars(rows, first)[:, 0],
        pairs.token_to_chars(rows, stop - 1)[:, 1],
    )
    windows = pairs.windows(160, 32)
    logits = logits_for([[(*span, "PER")] for span in spans], windows, BIOES, scheme="bioes")
    found = tokmap.decode_spans(logits, windows, BIOES, inner="own")
    assert without_scores(found) == [[(*span, "PER")] for span in zip(starts, ends, strict=True)]


def test_a_run_of_letters_stays_with_its_first_token():
    batch = reference("bert").encode_batch(["Lovelace's 北京 x"], add_special_tokens=False)
    assert batch.tokens(0) == ["love", "##lace", "'", "s", "北", "京", "x"]
    logits = np.eye(5)[[1, 3, 0, 0, 3, 0, 0]]
    assert without_scores(tokmap.decode_spans(logits, batch, BIO)) == [
        [(0, 8, "PER"), (11, 12, "LOC")]
    ]
    assert without_scores(tokmap.decode_spans(logits, batch, BIO, inner="own")) == [
        [(0, 4, "PER"), (4, 8, "LOC"), (11, 12, "LOC")]
    ]


def test_a_words_label_on_its_lone_space_is_read():
    batch = reference("phi3").encode_words([["in", "1984", "too"]])
    assert batch.tokens(0)[-6:-4] == ["▁", "1"]
    labels = tokmap.spread_labels([[0, 3, 0]], batch, ignore_index=0)
    assert without_scores(tokmap.decode_spans(np.eye(5)[labels], batch, BIO)) == [[(3, 7, "LOC")]]


@pytest.mark.parametrize(
    "names",
    [
        [name.replace("-", "_") for name in BIOES],
        [name.replace("E-", "L-").replace("S-", "U-") for name in BIOES],
        [name.replace("I-", "M-") for name in BIOES],
        dict(reversed(list(enumerate("-".join(name.split("-")[::-1]) for name in BIOES)))),
    ],
)
def test_other_ways_to_name_labels(names):
    batch = reference("bert").encode_batch(TEXTS)
    logits = logits_for(SPANS, batch, names, scheme="bioes")
    assert (logits == logits_for(SPANS, batch, BIOES, scheme="bioes")).all()
    assert without_scores(tokmap.decode_spans(logits, batch, names)) == SPANS


def stored(batch, folder):
    pytest.importorskip("pyarrow")
    batch.save(folder / "batch")
    return tokmap.Batch.load(folder / "batch")


def imported(batch, folder):
    live = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(HUB_TOKENIZERS["bert"])
    options = {"truncation": "only_second", "max_length": 9, "stride": 2, "padding": True}
    encoded = live(["who"] * 3, TEXTS, return_overflowing_tokens=True, **options)
    return tokmap.from_hf(encoded, [("who", text) for text in TEXTS])


@pytest.mark.parametrize(
    "change",
    [
        stored,
        imported,
        lambda batch, folder: stored(batch[::-1], folder),
        lambda batch, _: pickle.loads(pickle.dumps(batch)),
        lambda batch, folder: tokmap.Batch.concat([stored(batch[2:], folder), batch[:2]]),
    ],
)
def test_batches_from_elsewhere(change, tmp_path):
    windows = reference("bert").encode_batch(["who"] * 3, TEXTS).windows(9, 2).pad(side="left")
    windows = change(windows, tmp_path)
    logits = logits_for(SPANS, windows)
    assert without_scores(tokmap.decode_spans(logits, windows, BIO)) == SPANS
    answers = tokmap.best_spans(logits[:, 3], logits[:, 3], windows)
    assert answers == [[(18, 24, 18)], [], [(3, 7, 18)]]


@pytest.mark.slow
def test_an_import_without_texts_needs_inner_own():
    live = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(HUB_TOKENIZERS["bert"])
    batch = tokmap.from_hf(live(TEXTS))
    logits = logits_for(SPANS, batch)
    assert without_scores(tokmap.decode_spans(logits, batch, BIO, inner="own")) == SPANS
    with pytest.raises(ValueError, match="need the texts"):
        tokmap.decode_spans(logits, batch, BIO)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_logits_of_every_library(library, dtype):
    module = pytest.importorskip(library)
    dtype = getattr(module, dtype, None) or pytest.importorskip("ml_dtypes").bfloat16
    windows = reference("bert").encode_batch(TEXTS).windows(8, 2).pad(side="left")
    plain = logits_for(SPANS, windows).reshape(len(windows), 8, 5)
    logits = module.asarray(plain, dtype=dtype)
    if library == "torch":
        logits.requires_grad_()
    assert tokmap.decode_spans(logits, windows, BIO) == tokmap.decode_spans(plain, windows, BIO)
    answers = tokmap.best_spans(logits[..., 3], plain[..., 3].astype(float), windows)
    assert answers == [[(18, 24, 18)], [], [(3, 7, 18)]]


def test_the_order_of_texts():
    batch = reference("bert").encode_batch(TEXTS)
    windows = batch.windows(8, 2)
    for rows, order in [
        (batch[[2, 0, 2]], [2, 0, 2]),
        (batch[[2, 0, 1]].windows(8, 2), [2, 0, 1]),
        (batch[[2, 0, 1]].windows(8, 2)[::-1].pad().unpad(), [2, 0, 1]),
        (batch[[2, 0, 1]].windows(99), [2, 0, 1]),
        (
            tokmap.Batch.concat([windows, reference("bert").encode_batch(TEXTS).windows(8, 2)]),
            [0, 1, 2] * 2,
        ),
        (windows[::-1], [0, 1, 2]),
        (windows[windows.source_rows != 1], [0, 2]),
        (
            tokmap.Batch.concat([reference("bert").encode_batch(TEXTS[2:]), windows]),
            [2, 0, 1, 2],
        ),
        (batch[:0], []),
    ]:
        spans = [SPANS[index] for index in order]
        logits = logits_for(spans, rows) if order else np.zeros((0, 5))
        assert without_scores(tokmap.decode_spans(logits, rows, BIO)) == spans
    expected = logits_for(SPANS, windows)
    assert (logits_for([SPANS[row] for row in windows.source_rows], windows) == expected).all()
    assert (logits_for(SPANS, windows[-1:]) == expected[windows.row_offsets[-2] :]).all()


def test_the_windowed_sequence_is_found_or_asked_for():
    pairs = reference("bert").encode_batch(TEXTS, ["who"] * 3)
    windows = pairs.windows(9, 2, sequence=0)
    assert without_scores(tokmap.decode_spans(logits_for(SPANS, windows), windows, BIO)) == SPANS
    with pytest.raises(ValueError, match="sequence=0 or 1"):
        tokmap.label_spans(SPANS[:1], pickle.loads(pickle.dumps(windows[:1])))
    fitting = tokmap.Batch.concat(
        [pairs[:1].windows(99, sequence=0), pairs[1:].windows(99, sequence=0)]
    )
    logits = logits_for(SPANS, fitting)
    assert without_scores(tokmap.decode_spans(logits, fitting[:], BIO)) == SPANS
    with pytest.raises(ValueError, match=r"are longer .* sequence=0 or 1"):
        tokmap.decode_spans(logits, pairs, BIO)
    assert without_scores(tokmap.decode_spans(logits, pairs, BIO, sequence=0)) == SPANS


def test_lost_spans_are_counted_once_in_overlapping_windows():
    windows = reference("bert").encode_batch(["a b c \x00 d e f"]).windows(6, 3)
    with pytest.warns(UserWarning, match=r"^1 span has no token.*\(6, 7, 'PER'\)"):
        tokmap.label_spans([[(6, 7, "PER")]], windows)


@pytest.mark.parametrize(
    ("spans", "options", "message"),
    [
        ([[(0, 3, "PER")]] * 3, {}, "3 rows, but the batch has 2 texts"),
        ([(0, 3, "PER"), (0, 1, "PER")], {}, "row 0 of spans has 0, but must be a list of"),
        ([[], [(0.0, 3, "PER")]], {}, "row 1 .* two integers and a string"),
        ([[], [(0, 3, 1)]], {}, "row 1 .* two integers and a string"),
        ([[], None], {}, "row 1 of spans must be a sequence"),
        ([[], [(2, 2, "PER")]], {}, "row 1 .* start < end"),
        ([[], [(-1, 2, "PER")]], {}, "row 1 .* start < end"),
        ([[], [(0, 5, "PER")]], {}, "row 1 .* has 4 characters"),
        ([[], [(0, 2**70, "PER")]], {}, "row 1 .* has 4 characters"),
        ([[(2, 5, "LOC"), (0, 3, "PER")], []], {}, "row 0 .* overlap"),
        ([[], [(0, 4, "ORG")]], {"label_names": BIO}, "row 1 needs the label 'B-ORG'"),
        ([[], [(0, 4, "LOC")]], {"label_names": BIO, "scheme": "bioes"}, "label 'S-LOC'"),
        ([[], []], {"label_names": BIO[1:]}, "row 0 needs the label 'O'"),
        ([[], []], {"scheme": "io"}, "scheme must be one of"),
        ([[], []], {"sequence": 1}, "needs a batch of pairs"),
    ],
)
def test_bad_spans(spans, options, message):
    with pytest.raises(tokmap.TokmapError, match=message):
        tokmap.label_spans(spans, reference("bert").encode_batch(["Ada King", "Rémy"]), **options)


def test_bad_logits_and_windows():
    windows = reference("bert").encode_batch(["a b c d e f"]).windows(4)
    logits = np.zeros((3, 4, 5), np.float32)
    for call, message in [
        (lambda: tokmap.decode_spans(logits, windows, BIOES), r"\(3, 4, 5\).*\(3, 4\).* 9 labels"),
        (lambda: tokmap.decode_spans(logits, windows, {1: "O"}), "every label from 0"),
        (lambda: tokmap.decode_spans(logits, windows, range(5)), "must hold strings"),
        (lambda: tokmap.decode_spans(logits.argmax(2), windows, BIO), "not int64"),
        (lambda: tokmap.decode_spans(logits, windows[0], BIO), "must be a Batch"),
        (lambda: tokmap.decode_spans(logits[:2], windows[::2], BIO), "row 1 .* gap"),
        (lambda: tokmap.decode_spans(logits, windows[[0, 1, 0]], BIO), "rows 0 and 2 .* once"),
        (lambda: tokmap.best_spans(logits[..., 0], logits, windows), "end_logits has shape"),
        (lambda: tokmap.best_spans(logits, logits, windows, top_k=0), "top_k must be"),
        (lambda: tokmap.label_spans([[(0, 1, "PER")], [], []], windows), "spans differ"),
    ]:
        with pytest.raises(tokmap.TokmapError, match=message):
            call()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", "fd")
def test_logits_that_are_not_numbers_count_only_in_the_text(value, dtype):
    batch = reference("bert").encode_batch(["a", "a b c d e f g h i j k"], padding=True)
    for token, label in np.ndindex(11, 9):
        logits = np.zeros((2, 13, 9), dtype)
        logits[0, 2:] = value
        assert tokmap.decode_spans(logits, batch, BIOES) == [[], []]
        assert tokmap.best_spans(logits[..., 0], logits[..., 1], batch) == [[(0, 1, 0)]] * 2
        logits[1, 1 + token, label] = value
        with pytest.raises(ValueError, match="row 1 has logits that are NaN or infinite"):
            tokmap.decode_spans(logits, batch, BIOES)
        with pytest.raises(ValueError, match="row 1 has logits that are NaN or infinite"):
            tokmap.best_spans(logits[..., label], logits[..., 0], batch)
