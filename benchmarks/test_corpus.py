"""Corpora and stored batches. The corpus of 700 MB needs 11 GB of free disk."""

import os
import pickle
import shutil
import subprocess
import sys
import time

import pytest

import tokmap
from tests.support import corpus, reference, source

pytest.importorskip("pyarrow")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
UNCACHED = "import sys, tokmap; tokmap.encode_corpus(*sys.argv[1:4], cache=False)"
PEER = """
import sys, datasets, transformers
path, out, name, processes = sys.argv[1:]
datasets.disable_progress_bars()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

def encode(rows):
    encoded = tokenizer(rows["text"], return_offsets_mapping=True, verbose=False)
    return {**encoded, "word_ids": [each.word_ids for each in encoded.encodings]}

rows = datasets.Dataset.from_text(path, cache_dir=out)
print("ready", flush=True)
rows.map(encode, batched=True, num_proc=int(processes) or None)
"""


def run(*arguments):
    """Python's wall seconds, since it printed "ready" if it does, and its peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    with process.stdout:
        for line in process.stdout:
            start = time.perf_counter() if line == b"ready\n" else start
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def command(path, out, name="gpt2"):
    return run("-m", "tokmap", "encode", path, "-t", source(name), "-o", out)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def repeated(folder, times):
    """The English corpus is 7 MB."""
    path, data = folder / f"{times}.txt", "\n".join([*corpus("en"), ""]).encode()
    with path.open("wb") as file:
        for _ in range(times):
            file.write(data)
    return path


@pytest.mark.parametrize("times", [1, 10])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_encode_beside_datasets_map(name, times, folder, benchmark, record):
    """Our whole command, start-up included, beside only the peer's `map`. The target is 5."""
    pytest.importorskip("datasets")
    path = repeated(folder, times)
    ours, _ = benchmark.pedantic(command, (path, folder / "ours", name), rounds=1)
    uncached, _ = run("-c", UNCACHED, path, folder / "uncached", source(name))
    threads, processes = (
        run("-c", PEER, path, folder / f"peer{count}", source(name), count)[0]
        for count in (0, CORES)
    )
    record(
        ratio=min(threads, processes) / ours,
        seconds=ours,
        without_cache=uncached,
        peer_threads=threads,
        peer_processes=processes,
    )


def test_memory_and_opening_do_not_grow(folder, benchmark, race, record):
    """The targets: under 1,000 MB and within 20%, the same time to open, under 5% padding."""
    (small_time, small), (large_time, large) = (
        command(repeated(folder, times), folder / f"corpus{times}") for times in (10, 100)
    )
    record(mb_at_70=small, mb_at_700=large, seconds_at_70=small_time, seconds_at_700=large_time)

    def read_a_row(name):
        rows = tokmap.open_corpus(folder / name)
        return rows[len(rows) // 2].words

    race(lambda: read_a_row("corpus100"), {"at 70 MB": lambda: read_a_row("corpus10")}, rounds=9)
    rows = tokmap.open_corpus(folder / "corpus10")
    for max_tokens in (4096, 65536):
        start = time.perf_counter()
        sizes = [(each.attention_mask.sum(), len(each.ids)) for each in rows.batches(max_tokens)]
        real, padded = map(sum, zip(*sizes, strict=True))
        record(
            max_tokens=max_tokens,
            percent_padding=100 * (1 - real / padded),
            percent_full=100 * padded / (len(sizes) * max_tokens),
            million_tokens_a_second=real / (time.perf_counter() - start) / 1e6,
        )


def test_load_beside_reading_the_file(folder, race, record):
    batch, path = reference("gpt2").encode_batch(corpus("en")), folder / "batch.arrow"
    batch.save(path)
    pickled = pickle.dumps(batch)
    beside = {
        "save": lambda: batch.save(folder / "copy"),
        "unpickle": lambda: pickle.loads(pickled),
    }
    race(lambda: tokmap.Batch.load(path), {"read_bytes": path.read_bytes}, beside=beside)
    tokens = len(batch.ids)
    record(file_bytes_a_token=path.stat().st_size / tokens, pickled=len(pickled) / tokens)
