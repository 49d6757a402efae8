import csv
import math
import re
import textwrap
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tokmap
from tokmap.cli import app, spacing

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
tiny_models = import_module("scripts.tiny_models")
plain = import_module("tests.models.plain_scores")

KINDS = {
    "causal": ("gpt2", "AutoModelForCausalLM"),
    "masked": ("bert", "AutoModelForMaskedLM"),
    "headless": ("bert", "AutoModel"),
    "t5": ("t5", "AutoModelForSeq2SeqLM"),
}
TABLE = 'item,word,rt\n007,The,1.50\n8,No,NA\n007,"old,",-3\n8,,4\n007,man,\n8,null,6\n'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each kind's folder and model."""
    found = {}
    for kind, (model_type, auto_class) in KINDS.items():
        folder = tmp_path_factory.mktemp(kind)
        built = tiny_models.build(model_type, None, auto_class, bos_token_id=0)
        built.save_pretrained(folder)
        plain.letters_engine("$A").save(str(folder / "tokenizer.json"))
        found[kind] = folder, built
    return found


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(files, *flags, kind="causal", out="out.csv"):
        for name, content in files.items():
            if content is not None:
                Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        given = *files, "-m", models[kind][0], "-o", out, *flags
        return CliRunner().invoke(app, ["surprisal", *map(str, given)])

    return invoke


def written(result, name="out.csv"):
    """The output's columns, as text."""
    assert result.exit_code == 0, result.stderr
    with open(name, newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t" if name.endswith("tsv") else ","))
    return {column[0]: list(column[1:]) for column in zip(*rows, strict=True)}


def assert_scores(cells, expected):
    np.testing.assert_allclose([float(cell or "nan") for cell in cells], expected, atol=1e-4)


def expected_scores(models, texts, kind="causal", measure="surprisal", **options):
    """Flat, for texts that are lists of words."""
    batch = plain.letters().encode_words(texts)
    scores = tokmap.score(models[kind][1], batch, measures=measure, **options)[measure]
    return np.concatenate([row[: len(text)] for row, text in zip(scores, texts, strict=True)])


def test_running_text(run, models):
    text = "The old man,\n\nthe boats."
    files = {"a.txt": f"\ufeff\n {text}\n".replace("\n", " \r\n"), "b.txt": "No"}
    result = run(files, "--bits", "--entropy", "--rank", "--words", "whitespace")
    found = written(result)
    assert result.stdout == "Wrote 6 rows to out.csv, in bits\n"
    assert {name: " ".join(found[name]) for name in list(found)[:5]} == {
        "file": "a.txt a.txt a.txt a.txt a.txt b.txt",
        "line": "2 2 2 4 4 1",
        "word": "0 1 2 3 4 0",
        "text": "The old man, the boats. No",
        "n_tokens": "3 3 4 3 6 2",
    }
    batch = plain.letters().encode_batch([text, "No"], words="whitespace")
    for name, values in tokmap.score(models["causal"][1], batch, measures=plain.MEASURES).items():
        unit = 1 if name == "rank" else math.log(2)
        assert_scores(found[name], values[~values.isnan()] / unit)


@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [
        ("causal", ["--correction", "none"], {"correction": False}),
        ("causal", ["--correction", "whitespace"], {"correction": "whitespace"}),
        ("causal", ["--window", 5, "--overlap", 1], {"window": 5, "overlap": 1}),
        ("masked", [], {}),
        ("masked", ["--masking", "word"], {"masking": "word"}),
    ],
)
def test_a_text_a_line(run, models, kind, flags, options):
    found = written(run({"a.txt": "The old\n\nman\n"}, "--lines", *flags, kind=kind))
    assert (found["line"], found["word"]) == (["1", "1", "3"], ["0", "1", "0"])
    assert_scores(
        found["surprisal"], expected_scores(models, [["The", "old"], ["man"]], kind, **options)
    )


def test_without_a_start_token_the_first_word_has_no_value(run):
    result = run({"a.txt": "The old"}, "--no-bos", out="out.parquet")
    assert result.stdout.endswith("in nats; 1 without a value\n")
    assert parquet.read_table("out.parquet")["surprisal"].is_null().to_pylist() == [True, False]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.CSV", "\ufeffReading times\n\n" + TABLE.replace("\n", "\r\n") + ",,\r\n"),
        ("a.csv", TABLE.replace(",", ";").replace('"old;"', "old,")),
        ("a.tok", TABLE.replace(",", "\t").replace('"old\t"', "old,")),
    ],
)
def test_a_table_keeps_its_rows_and_cells(run, models, name, content):
    found = written(run({name: content}, "--column", "word", "--text-id", "item"))
    scores = found.pop("surprisal")
    assert found == {
        "item": ["007", "8", "007", "8", "007", "8"],
        "word": ["The", "No", "old,", "", "man", "null"],
        "rt": ["1.50", "NA", "-3", "4", "", "6"],
    }
    expected = expected_scores(models, [["The", "old,", "man"], ["No", "null"]])
    assert_scores(scores, np.append(expected, np.nan)[[0, 3, 1, 5, 2, 4]])


def test_readers_of_one_text_and_several_files(run, models):
    given = pa.table({"who": [1, 1, 2, 2, 2], "item": [1, 1, 1, 1, 2], "word": [*"ababa"]})
    parquet.write_table(given, "a.parquet")
    parquet.write_table(given[3:], "b.parquet")
    flags = "--column", "word", "--text-id", "who", "--text-id", "item", "--prefix", "x_"
    run({"a.parquet": None, "b.parquet": None}, *flags, out="out.parquet")
    found = parquet.read_table("out.parquet")
    assert found.select(given.column_names) == pa.concat_tables([given, given[3:]])
    assert found["file"].to_pylist() == ["a.parquet"] * 5 + ["b.parquet"] * 2
    expected = expected_scores(models, [[*"ab"], [*"ab"], ["a"], ["b"], ["a"]])
    np.testing.assert_allclose(found["x_surprisal"], expected, atol=1e-4)


def test_words_without_spaces(run, models):
    found = written(run({"a.csv": "word\nab\nc\n"}, "--column", "word", "--no-spaces"))
    batch = plain.letters().encode_batch(["abc"], words=[["ab", "c"]])
    assert_scores(found["surprisal"], tokmap.score(models["causal"][1], batch)["surprisal"][0])


def test_a_real_model_and_words_that_a_spreadsheet_would_run(run):
    words = ["=1+1", "@a", "-x", "+A1", '"No', "-3.5", "--", 'way"']
    files = {"a.tsv": "word\t=note\n" + "".join(f"{word}\t{word}\n" for word in words)}
    flags = "--column", "word", "-m", "distilbert/distilgpt2"
    safe = written(run(files, *flags))
    assert safe["word"] == safe["'=note"] == [f"'{word}" for word in words[:4]] + words[4:]
    exact = written(run(files, *flags, "--no-escape", out="out.tsv"), "out.tsv")
    assert (exact["word"], exact["surprisal"]) == (words, safe["surprisal"])
    assert min(map(float, safe["surprisal"])) > 0


WORD = ["--column", "word"]


def column_of(words, **others):
    rows = zip(words, *others.values(), strict=True)
    return "".join("\t".join(map(str, row)) + "\n" for row in [("word", *others), *rows])


@pytest.mark.parametrize("ending", ["csv", "tsv"])
def test_its_own_table_is_scored_as_the_words_were(run, models, ending):
    words = ["The", "-LRB-", "=a", "'=b", "'tis", "@c", "-3"]
    files = {"a.tsv": column_of(words, note=words)}
    first = written(run(files, *WORD, out=f"own.{ending}"), f"own.{ending}")
    assert first["word"] == ["The", "'-LRB-", "'=a", "''=b", "'tis", "'@c", "-3"]
    again = written(run({f"own.{ending}": None}, *WORD, "--prefix", "x_"))
    assert_scores(again.pop("x_surprisal"), expected_scores(models, [words]))
    assert again == first


def test_an_apostrophe_that_may_be_an_escape_is_asked_about(run):
    files = {"a.tsv": column_of(["The", "'-a"])}
    assert "line 3: the word could be '-a or -a" in run(files, *WORD).stderr
    for flag, word in [("--unescape", "-a"), ("--no-unescape", "'-a")]:
        assert written(run(files, *WORD, flag, "--no-escape"))["word"] == ["The", word]


STORY = ["The", "old", "man", "saw", "the", "boats", "go", "out", "to", "sea."]


@pytest.mark.parametrize("has_readers", [True, False])
@pytest.mark.parametrize("by_word", [True, False])
@pytest.mark.parametrize("readings", [[STORY] * 2, [STORY[:2]] * 2, [STORY[:3]] * 5])
def test_readers_who_share_a_text_id(run, models, readings, by_word, has_readers):
    rows = [(at, who, word) for who, words in enumerate(readings) for at, word in enumerate(words)]
    _, readers, words = zip(*(sorted(rows) if by_word else rows), strict=True)
    files = {
        "a.tsv": column_of(words, item=[1] * len(words), **{"who": readers} if has_readers else {})
    }
    flags = *WORD, "--text-id", "item"
    assert re.search("line 2: .*--text-id.*--repeats", run(files, *flags).stderr)
    if has_readers and not by_word:
        as_one = written(run(files, *flags, "--repeats"))["surprisal"]
        assert_scores(as_one, expected_scores(models, [list(words)]))
        apart = written(run(files, *flags, "--text-id", "who"))["surprisal"]
        assert_scores(apart, expected_scores(models, readings))


@pytest.mark.parametrize(
    "second", [STORY[:4], STORY[::2] + STORY[-1:], STORY[:2] + STORY[3:5] + STORY[6:8] + STORY[9:]]
)
def test_a_reader_who_stopped_or_skipped_words(run, second):
    files = {"a.tsv": column_of(STORY + second, who=[1] * len(STORY) + [2] * len(second))}
    assert "perhaps 'who'" in run(files, *WORD).stderr


@pytest.mark.parametrize(
    "text", ["a", "He said that that was all he had had", "The dog saw the cat and the dog ran off"]
)
def test_words_may_recur_by_chance(run, text):
    assert written(run({"a.tsv": column_of(text.split())}, *WORD))["word"] == text.split()


@pytest.mark.parametrize(
    ("spaced", "joined"),
    [
        ("The end .", "The end."),
        ('He said , " No ( not yet ) ! " and left ...', 'He said, "No (not yet)!" and left...'),
        ("It is $ 5 or 4 € .", "It is $5 or 4 €."),
        ("I do n't know the boys ' names", "I don't know the boys' names"),
        ("So „ nein “ & “ no ” - ' a '", "So „nein“ & “no” - 'a'"),
    ],
)
def test_marks_in_rows_of_their_own(run, models, spaced, joined):
    words = spaced.split()
    files, flags = {"a.tsv": column_of(words)}, (*WORD, "--no-quoting")
    assert re.search(
        "line .: .* has a row of its own. Pass --join-marks", run(files, *flags).stderr
    )
    for flag, text in [("--join-marks", joined), ("--no-join-marks", spaced)]:
        batch = plain.letters().encode_batch([text], words=[words])
        expected = tokmap.score(models["causal"][1], batch)["surprisal"][0]
        assert_scores(written(run(files, *flags, flag))["surprisal"], expected)
    after = spacing.spaces_beside_marks(words)
    assert (
        "".join(word + " " * has for word, has in zip(words, after, strict=True)).strip() == joined
    )


@pytest.mark.parametrize(
    "cells", [["TRUE", "false", "1"], [" ", "", ""], ["_", "Gloss=x|SpaceAfter=No", ""]]
)
def test_a_column_of_spaces(run, models, cells):
    files = {"a.tsv": column_of(["The", "end", "."], space=cells)}
    batch = plain.letters().encode_batch(["The end."], words=[["The", "end", "."]])
    found = written(run(files, *WORD, "--spaces-column", "space"))["surprisal"]
    assert_scores(found, tokmap.score(models["causal"][1], batch)["surprisal"][0])


def test_hard_wrapped_prose(run, models):
    lines = [
        "",
        "It was the best of times, and the worst of ",
        "  times, as he said.",
        "",
        "So it is.",
    ]
    files, flags = {"a.txt": "\r\n".join(lines)}, ("--words", "whitespace")
    assert re.search("hard-wrapped.*--unwrap.*--no-unwrap", run(files).stderr)
    unwrapped = "It was the best of times, and the worst of times, as he said.\n\nSo it is."
    for flag, text in [("--unwrap", unwrapped), ("--no-unwrap", "\n".join(lines).strip())]:
        found = written(run(files, *flags, flag))
        batch = plain.letters().encode_batch([text], words="whitespace")
        assert_scores(found["surprisal"], tokmap.score(models["causal"][1], batch)["surprisal"][0])
        assert "".join(found["line"]) == "2" * 10 + "3" * 4 + "5" * 3
    by_paragraph = written(run(files, *flags, "--unwrap", "--lines"))
    assert by_paragraph["word"] == list(map(str, [*range(14), *range(3)]))


PROSE = (
    "It was the best of times and it was the worst of times for everyone who lived in the old town "
    "by the river. Nobody knew what the next year would bring to the people there"
)


@pytest.mark.parametrize(
    ("prose", "gap", "rest"),
    [
        (PROSE, "\n", "\n\nYes." * 40),
        (PROSE, "\n\n", ""),
        (PROSE.lower().replace(".", ""), "\n", ""),
    ],
    ids=["among short lines", "double-spaced", "a transcript"],
)
def test_other_kinds_of_wrapped_prose(run, prose, gap, rest):
    files = {"a.txt": gap.join(textwrap.wrap(prose, 50)) + rest}
    assert "hard-wrapped" in run(files).stderr
    found, expected = written(run(files, "--unwrap")), written(run({"a.txt": prose + rest}))
    assert found["surprisal"] == expected["surprisal"]
    assert found["line"][len(prose.split()) - 1] == str(3 * len(gap) + 1)


@pytest.mark.parametrize("text", ["a well - known man", "the boys ' dog and the girls ' cat"])
def test_a_mark_that_may_touch_either_word_needs_a_column(run, text):
    files = {"a.tsv": column_of(text.split())}
    assert "has a row of its own" in run(files, *WORD).stderr
    assert re.search("line 4: .* --spaces-column", run(files, *WORD, "--join-marks").stderr)


def test_ids_that_start_again_do_not_join_texts(run):
    words = ["The dog barked.", "It was loud.", "Prices rose again.", "Nobody bought bread."]
    ids = {"story": np.repeat([1, 2], 6), "item": np.repeat([1, 2, 1, 2], 3)}
    files, flags = (
        {"a.tsv": column_of(" ".join(words).split(), **ids)},
        (*WORD, "--text-id", "item"),
    )
    assert "line 8: this --text-id was an earlier passage's" in run(files, *flags).stderr
    assert len(written(run(files, *flags, "--text-id", "story"))["word"]) == 12


def test_unwrapping_adds_no_space_to_chinese(run):
    found = written(run({"a.txt": "我们喜欢\n北京"}, "--unwrap", "--words", "whitespace"))
    assert found["text"] == ["我们喜欢北京"]


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"a.txt": None}, [], "a.txt: there is no such file"),
        ({"a.txt": " \n"}, [], "a.txt has no words"),
        ({"a.txt": b"a\ncaf\xe9"}, [], "line 2: this is not UTF-8"),
        ({"a.txt": "The old".encode("utf-16")}, [], "UTF-16"),
        ({"a.docx": "a"}, [], "is a .docx file"),
        ({"a.csv": TABLE}, [], "pass --column"),
        ({"a.csv": TABLE}, ["--column", "w"], "no column 'w'; the columns are 'item'"),
        ({"a.csv": TABLE}, [*WORD, "--text-id", "id"], "no column 'id'"),
        ({"a.csv": TABLE}, [*WORD, "--text-id", "rt"], "line 6: 'rt' is empty"),
        ({"a.csv": TABLE}, [*WORD, "-o", "a.csv"], "is also an input"),
        ({"a.csv": "word,surprisal\na,1\n"}, WORD, "has a column 'surprisal' already"),
        ({"a.csv": "word\n我们\n喜欢\n"}, WORD, "written without spaces: pass --no-spaces"),
        ({"a.csv": TABLE}, [*WORD, "--spaces-column", "rt"], "'rt' holds '1.50', but must say"),
        ({"a.csv": "word\n"}, WORD, "no words in the column"),
        ({"a.csv": 'word\n"No\nway"\n'}, WORD, "line 2: a quote joins"),
        ({"a.tsv": 'word\tn\n"No"\t1\n'}, WORD, 'line 2: the word could be No or "No"'),
        ({"a.txt": "a"}, ["-o", "out.xlsx"], "must end in .csv"),
        ({"a.txt": "a"}, ["-o", "absent/out.csv"], "cannot write absent.out.csv"),
        ({"a.txt": "a"}, ["--device", "abacus"], "cannot use the device abacus"),
        ({"a.txt": "a"}, ["--window", 5000], "takes at most 1024"),
    ],
)
def test_a_failure_is_one_line_and_leaves_the_output(run, files, flags, cause):
    Path("out.csv").write_text("before")
    result = run(files, *flags)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert re.search(cause, result.stderr)
    assert Path("out.csv").read_text() == "before"
    assert {path.name for path in Path().iterdir()} <= {"out.csv", *files}


@pytest.mark.parametrize(
    ("kind", "cause"), [("headless", "results would be random"), ("t5", "is an encoder-decoder")]
)
def test_a_model_of_the_wrong_kind(run, kind, cause):
    result = run({"a.txt": "a"}, kind=kind)
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize("flags", [["--text-id", "item"], [*WORD, "--words", "whitespace"]])
def test_a_flag_that_would_do_nothing_is_refused(run, flags):
    assert run({"a.txt": "a"}, *flags).exit_code == 2
