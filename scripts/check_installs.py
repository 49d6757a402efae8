"""Installs tokmap as users do, into fresh environments outside the checkout, and runs it.

The checks are `wheel`, `sdist`, `git` (of the last commit), each extra by its name (`images` with
the lowest Pillow), `hooks` (the manual's page on TransformerLens and nnsight, with their newest
releases), and three that also run tests: `lowest`, on the lowest versions declared;
`lowest-models`, on the lowest transformers, which is apart because it lifts other packages; and
`newest`, on the newest Python that conda-forge has, which needs micromamba. Arguments choose among
them.

Four checks run `attribute`. From the wheel, `models` has the newest transformers and
`lowest-models` the lowest. From the git URL, `git-models` and `git-lowest-models` do the same.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.examples import HOOKS_PAGE, code_of
from scripts.requirements import EXTRAS, requirements

ROOT = Path(__file__).resolve().parents[1]
CHECKS = (
    "wheel",
    *EXTRAS,
    "sdist",
    "git",
    "git-models",
    "git-lowest-models",
    "hooks",
    "lowest",
    "lowest-models",
    "newest",
)
# Any other release of torch is a download of gigabytes, so its floor is not tried.
TORCH = next(line for line in (ROOT / "constraints.txt").read_text().split() if "torch==" in line)
TEST_TOOLS = ("pytest", "hypothesis")
# Images are read by a processor of transformers.
MODEL_EXTRAS = ["models", "images"]
MODEL_STACK = ("transformers", "tokenizers", "huggingface_hub")
TOKENIZER_TOOLS = ("sentencepiece", "protobuf", "sacremoses", "mistral-common")
MODEL_TESTS = ("tests/backends", "tests/cli", "tests/models", "tests/tokenizer")


def run(*command: object, cwd: Path) -> None:
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@functools.cache
def distributions(folder: Path) -> tuple[Path, Path]:
    """The sdist, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT, cwd=ROOT / "scripts")
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def lowest(*names: str) -> list[str]:
    return [each for each in requirements(MODEL_EXTRAS, lowest=True) if each.startswith(names)]


def check(name: str, folder: Path, dist: Path) -> None:
    python = folder / "env" / "bin" / "python"
    if name == "newest":
        packages = ("--channel", "conda-forge", "python", "pip")
        run("micromamba", "create", "--yes", "--quiet", "--prefix", "./env", *packages, cwd=folder)
    else:
        run(sys.executable, "-m", "venv", "env", cwd=folder)
    extras = [name] if name in EXTRAS else []
    floors = lowest(*MODEL_STACK)

    if name == "git":
        wanted = [f"git+{ROOT.as_uri()}"]
    elif name in ("git-models", "git-lowest-models"):
        extras = ["models"]
        # Older releases of pip take a named URL only if it has a host.
        url = ROOT.as_uri().replace("file://", "git+file://localhost")
        wanted = [f"tokmap[models] @ {url}", *(floors if "lowest" in name else [])]
    elif name == "images":
        extras = MODEL_EXTRAS
        wanted = [f"{distributions(dist)[1]}[models,images]", *lowest("pillow")]
    elif name == "sdist":
        wanted = [distributions(dist)[0]]
    elif name == "hooks":
        extras = ["models"]
        wanted = [f"{distributions(dist)[1]}[models]", "transformer-lens", "nnsight"]
    elif name == "newest":
        wanted = [distributions(dist)[0], *TEST_TOOLS]
    elif name == "lowest-models":
        extras = MODEL_EXTRAS
        wanted = [distributions(dist)[1], *floors, *TEST_TOOLS, *TOKENIZER_TOOLS]
    elif name == "lowest":
        extras = [extra for extra in EXTRAS if extra not in MODEL_EXTRAS]
        wanted = [distributions(dist)[1], *requirements(extras, lowest=True), *TEST_TOOLS]
    else:
        wanted = [f"{distributions(dist)[1]}{f'[{name}]' * len(extras)}"]
    install_and_run(python, wanted, extras, folder)
    if name == "hooks":
        # nnsight reads the source of its `with` blocks, so they must be in a file.
        (folder / "page.py").write_text(code_of(HOOKS_PAGE), "utf-8")
        run(python, "-I", "page.py", cwd=folder)
    if name in ("lowest", "newest"):
        run_tests(python, folder)
    if name == "lowest-models":
        run_tests(python, folder, *MODEL_TESTS)


def install_and_run(python: Path, wanted: list[object], extras: list[str], folder: Path) -> None:
    pins = [TORCH] if "models" in extras else []
    run(python, "-m", "pip", "install", "--quiet", *wanted, *pins, cwd=folder)
    run(python, "-I", ROOT / "scripts" / "smoke.py", *extras, cwd=folder)


def run_tests(python: Path, folder: Path, *paths: str) -> None:
    """On a copy of the checkout without the package's code, so that the installed one is tested."""
    left_out = shutil.ignore_patterns(".*", "build", "tokmap", "*.egg-info", "test_corpora.py")
    copy = shutil.copytree(ROOT, folder / "checkout", ignore=left_out)
    kernels, code = Path("tokmap/_kernels"), shutil.ignore_patterns("*.py", "*.so")
    shutil.copytree(ROOT / kernels, copy / kernels, ignore=code)
    arguments = shlex.split(os.environ.get("PYTEST_ARGS", ""))
    chosen = ["-o", f"testpaths={' '.join(paths)}"] if paths else []
    run(python, "-m", "pytest", "-q", *chosen, *arguments, cwd=copy)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CHECKS):
        sys.exit(f"{', '.join(unknown)}: the checks are {', '.join(CHECKS)}")
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PIP_CONSTRAINT", None)
    os.environ.setdefault("TOKMAP_TEST_DATA", str(ROOT.parent / "shared" / "data"))
    failed = []
    with tempfile.TemporaryDirectory() as dist:
        for name in names:
            print(f"=== {name}", flush=True)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    check(name, Path(folder), Path(dist))
            except (subprocess.CalledProcessError, FileNotFoundError) as error:
                print(error, flush=True)
                failed.append(name)
    print(f"installs: {len(names) - len(failed)} passed, {len(failed)} failed")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHECKS))
