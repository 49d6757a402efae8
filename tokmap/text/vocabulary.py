"""What a batch knows of its tokenizer."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokmap.text.texts import Texts

# Bits of Vocabulary.flags. They are stored in files, and mirrored in _kernels/flags.pxd.
SPECIAL = 1
ADDED = 2  # matched in the text before the model runs
LONE_SPACE = 4  # just one U+0020 or marker
UNUSED = 8  # a gap between ids


class Roles(NamedTuple):
    pad: int | None = None
    bos: int | None = None
    eos: int | None = None
    unk: int | None = None


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Each id's token as the engine writes it (`Ġthe`, `##ing`) and its flags."""

    tokens: Texts
    flags: NDArray[np.uint8]
    roles: Roles
    padding_side: str = "right"
    lists_type_ids: bool = False

    def __len__(self) -> int:
        return len(self.flags)

    @property
    def padding_id(self) -> int:
        return next(i for i in (self.roles.pad, self.roles.eos, 0) if i is not None)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for vocabularies in which every id is the same token."""
        digest = hashlib.sha256(self.tokens.utf8.offsets.astype("<i8").tobytes())
        digest.update(self.tokens.utf8.values.data)
        return digest.hexdigest()

    @cached_property
    def token_ids(self) -> dict[str, int]:
        used = np.flatnonzero(self.flags & UNUSED == 0)
        return dict(zip(self.tokens.take(used).strings, used.tolist(), strict=True))
