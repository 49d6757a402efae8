"""manifest.json: what a corpus is made from, written first, and its shards, added last."""

import json
import zlib
from pathlib import Path
from typing import Any

from tokmap._errors import InputError, MissingFileError
from tokmap._files import file_errors, replacing
from tokmap.batch.stored.layout import FORMAT_VERSION, check_version

MANIFEST = "manifest.json"
SHARDS = "shard-*.arrow"
KIND = "tokmap corpus"

Manifest = dict[str, Any]


def shard_path(folder: Path, index: int) -> Path:
    return folder / SHARDS.replace("*", f"{index:06}")


def write_manifest(folder: Path, fields: Manifest) -> None:
    manifest = {"format": KIND, "format_version": FORMAT_VERSION, **fields}
    with replacing(folder / MANIFEST) as unfinished:
        unfinished.write_bytes(json.dumps({**manifest, "crc32": checksum(manifest)}).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with file_errors("read", path):
        if not path.exists():
            raise MissingFileError(f"{folder} is not a corpus: it has no {MANIFEST}")
        written = path.read_bytes()
    try:
        manifest = json.loads(written)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != KIND:
        raise InputError(f"{path} is not the manifest of a tokmap corpus")
    check_version(manifest.get("format_version"), str(path))
    if manifest.pop("crc32", None) != checksum(manifest):
        raise InputError(f"{path} is damaged or was altered: its checksum does not match")
    return manifest


def checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
