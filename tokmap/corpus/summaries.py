"""What a corpus's folder holds, finished or not, from its manifest alone."""

from pathlib import Path

from tokmap._errors import InputError
from tokmap._files import file_errors
from tokmap.corpus.manifests import SHARDS, read_manifest, shard_path


def summarize(folder: Path) -> list[tuple[str, str]]:
    """Labelled lines."""
    manifest = read_manifest(folder)
    tokenizer, shards = manifest["tokenizer"], manifest.get("shards")
    options = {"column": manifest["column"], **manifest["options"]}
    made = [
        ("tokenizer", f"{tokenizer['name']}, fingerprint {tokenizer['fingerprint'][:16]}"),
        ("options", ", ".join(f"{name}={value!r}" for name, value in options.items())),
    ]
    if shards is None:
        done = len(list(folder.glob(SHARDS)))
        planned = sum(len(each["parts"]) for each in manifest["inputs"])
        state = f"{done:,} of {planned:,} shards; run the same encoding again to resume"
        inputs = [("input", each["path"]) for each in manifest["inputs"]]
        return [("unfinished", state), *made, *inputs]

    for index, shard in enumerate(shards):
        with file_errors("read", path := shard_path(folder, index)):
            if path.stat().st_size != shard["bytes"]:
                raise InputError(f"{path} is damaged: run the same encoding again to replace it")
    totals = [
        (name, f"{sum(each[name] for each in shards):,}") for name in ("rows", "tokens", "words")
    ]
    totals += [
        ("longest", f"{max(shard['longest'] for shard in shards):,} tokens"),
        ("shards", f"{len(shards):,}, {sum(shard['bytes'] for shard in shards) / 1e6:,.1f} MB"),
    ]
    inputs, each_shard = [], iter(shards)
    for each in manifest["inputs"]:
        rows = sum(next(each_shard)["rows"] for _ in each["parts"])
        inputs.append(("input", f"{each['path']}, {rows:,} rows"))
    return [*totals, *made, *inputs]
