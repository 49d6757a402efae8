"""`python -m fuzz TARGET [libFuzzer flags, or a file to run once]`. `make fuzz` runs every target.

Inputs that reach new code are kept in build/fuzz/TARGET, and finds beside that folder.
"""

import contextlib
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tokmap"]):
    import tokmap
    from fuzz.targets import TARGETS

_, name, *flags = sys.argv
corpus, folder = Path("build/fuzz", name), Path("build/fuzz/scratch", name)
for path in (corpus, folder):
    path.mkdir(parents=True, exist_ok=True)


# A kernel cannot raise, so a failed bounds check arrives here.
unraisable = []
sys.unraisablehook = unraisable.append


def run(data: bytes) -> None:
    with contextlib.suppress(tokmap.TokmapError):
        TARGETS[name].run(data, folder)
    if unraisable:
        raise AssertionError(f"in {unraisable[0].object}") from unraisable[0].exc_value


for number, seed in enumerate(TARGETS[name].seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
    # This loads the tokenizers before the clock starts.
    run(seed)

defaults = [
    f"-artifact_prefix={corpus}-",
    "-max_len=512",
    "-detect_leaks=0",
    "-timeout=30",
    "-rss_limit_mb=8192",
]
inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
atheris.Setup([name, *defaults, *flags, *inputs], run)
atheris.Fuzz()
