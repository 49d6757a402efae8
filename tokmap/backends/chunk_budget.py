"""When the chunk cache may try a block of text.

Times are nanoseconds on two cores, estimated from sizes, so no choice depends on a clock.
"""

# Of the time that the engine would take, the share that the cache may lose.
SHARE = 0.05
# What one call may leave for later ones to lose.
MAX_CREDIT = 20e6

# Looking a block up: for the block, for each byte, and for each distinct chunk that is not known.
LOOKUP, LOOKUP_BYTE, MISS = 80e3, 3, 200
# Learning those chunks: for the block, and for each chunk, beside the engine's own work.
LESSON, LESSON_CHUNK = 400e3, 700
# Random words are about this long.
WORST_CHUNK_BYTES = 8


class Budget:
    """Credit comes from a share of all text, and from what the cache saves. Nothing is borrowed."""

    def __init__(self, byte_cost: float, chunk_cost: float) -> None:
        self._byte_cost, self._chunk_cost = byte_cost, chunk_cost
        # After a refusal, the credit that would have been needed.
        self._credit = self._price = 0.0

    def admits(self, size: int) -> bool:
        """Whether to begin a call of this many bytes in the cache. It earns its share here."""
        self._credit = min(self._credit, MAX_CREDIT) + SHARE * self._byte_cost * size
        return size * (self._byte_cost - LOOKUP_BYTE) > LOOKUP

    @property
    def affordable_bytes(self) -> float:
        """How much may be looked up, should none of it be known."""
        if self._credit < self._price:
            return 0
        return (self._credit - LOOKUP) / (LOOKUP_BYTE + MISS / WORST_CHUNK_BYTES)

    def accepts(self, size: int, new_chunks: int, new_bytes: int) -> bool:
        """Pay for a block that was looked up, and if the credit allows, for finishing it."""
        lookup = LOOKUP + LOOKUP_BYTE * size
        spent = lookup + MISS * new_chunks
        loss = spent - self._byte_cost * size
        if new_chunks:
            encoding = self._byte_cost * new_bytes + self._chunk_cost * new_chunks
            loss += LESSON + LESSON_CHUNK * new_chunks + encoding + lookup
        is_accepted = loss <= max(self._credit, spent)
        self._credit -= loss if is_accepted else spent
        self._price = 0 if is_accepted else min(loss, MAX_CREDIT)
        return is_accepted
