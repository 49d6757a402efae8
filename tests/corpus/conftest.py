import pytest

from tokmap.corpus import line_files, parts


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """A few rows a shard, so that small files have many boundaries."""
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(parts, "PART_BYTES", 400)
    monkeypatch.setattr(line_files, "SLACK_BYTES", 16)
