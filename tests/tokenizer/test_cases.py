"""Small inputs on which tokenizer libraries go wrong, with model-labelled answers."""

import json

import numpy as np

from tests.support import FILE_TOKENIZERS, HUB_TOKENIZERS, data_path, reference

SHORT_NAMES = {name: short for short, name in HUB_TOKENIZERS.items()} | {
    f"tokenizers/{name}.tokenizer.json": short for short, name in FILE_TOKENIZERS.items()
}


def test_every_case_gives_its_values():
    cases = list(map(json.loads, data_path("../cases.jsonl").read_text("utf-8").splitlines()))
    found = {}
    for case in cases:
        options = {"add_special_tokens": False, **case.get("options", {})}
        encoding = reference(SHORT_NAMES[case["tokenizer"]]).encode(case["text"], **options)
        values = {name: getattr(encoding, name) for name in case["expect"]}
        found[case["name"]] = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in values.items()
        }
    assert cases
    assert found == {case["name"]: case["expect"] for case in cases}
