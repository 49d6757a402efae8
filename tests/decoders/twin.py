"""The decoders in plain Python, and strategies that make decoders and tokens."""

import itertools
import re

from hypothesis import strategies as st

from tokmap import decoders

PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_LETTER = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}
LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


def as_letters(data):
    return "".join(LETTER_OF_BYTE[byte] for byte in data)


def clean_up(text):
    for old in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " do not", " 's", " 've", " 're"):
        text = text.replace(old, " don't" if old == " do not" else old.strip())
    return text


def byte_fallback(tokens):
    is_byte = re.compile(r"<0x[+0-9a-fA-F][0-9a-fA-F]>").fullmatch
    for are_bytes, run in itertools.groupby(tokens, lambda token: bool(is_byte(token))):
        if not are_bytes:
            yield from run
            continue
        data = bytes(int(token[3:5], 16) for token in run)
        try:
            yield data.decode()
        except UnicodeDecodeError:
            yield from "\ufffd" * len(data)


def strip(token, content, left, right):
    token = token[min(left, len(token) - len(token.lstrip(content))) :]
    return token[: len(token) - min(right, len(token) - len(token.rstrip(content)))]


def decode_chain(decoder, tokens):
    match decoder:
        case decoders.BPE(suffix):
            return [t.replace(suffix, " " * (n < len(tokens))) for n, t in enumerate(tokens, 1)]
        case decoders.ByteLevel():
            data = (
                bytes(map(BYTE_OF_LETTER.get, t)) if set(t) <= set(BYTE_OF_LETTER) else t.encode()
                for t in tokens
            )
            return [b"".join(data).decode(errors="replace")]
        case decoders.ByteFallback():
            return list(byte_fallback(tokens))
        case decoders.WordPiece(prefix, cleanup):
            rest = [t[len(prefix) :] if t.startswith(prefix) else " " + t for t in tokens[1:]]
            return [clean_up(t) if cleanup else t for t in tokens[:1] + rest]
        case decoders.Metaspace(marker, scheme):
            first = [token.replace(marker, " " * (scheme == "never")) for token in tokens[:1]]
            return first + [token.replace(marker, " ") for token in tokens[1:]]
        case decoders.CTC(pad, delimiter, cleanup):
            kept = [token.replace(pad, "") for token, _ in itertools.groupby(tokens)]
            kept = [clean_up(t).replace(delimiter, " ") if cleanup else t for t in kept]
            return list(filter(None, kept))
        case decoders.Replace(pattern, content, regex=False):
            return [token and token.replace(pattern, content) for token in tokens]
        case decoders.Strip(content, left, right):
            return [strip(token, content, left, right) for token in tokens]
        case decoders.Fuse():
            return ["".join(tokens)]
        case decoders.Sequence(members):
            for member in members:
                tokens = decode_chain(member, tokens)
            return tokens


FRAGMENTS = [
    *(
        "",
        "a",
        "b",
        "é",
        "中",
        "😀",
        " ",
        "\n",
        "▁",
        "_",
        "##",
        "#",
        "</w>",
        "<pad>",
        "|",
        "Ġ",
        "Ċ",
    ),
    *(".", "?", "!", ",", "'", "' ", "n't", "'m", "'s", "'ve", "'re", "do not", "<0x", "41>"),
    *map(LETTER_OF_BYTE.get, b"\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe4\xed\xf0\xf4\xf5\x00\xad"),
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in b" A\xc3\xe4\xb8\xad\xed\xa0\x80\xf0\x9f\xff"]
BYTE_TOKENS += ["<0xa9>", "<0x+A>", "<0xG1>"]
token = st.one_of(
    st.sampled_from(FRAGMENTS),
    st.sampled_from(BYTE_TOKENS),
    st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join),
    st.text(max_size=3),
)
tokens = st.one_of(
    st.lists(token, max_size=10),
    st.lists(st.sampled_from([*BYTE_TOKENS, "a"]), max_size=10),
    st.lists(st.sampled_from(["a", "b", "<pad>", "|"]), max_size=10),
)

_marker = st.sampled_from(["##", "</w>", "<pad>", "|", "▁", "a", "ab", " ", "é", ""])
_character = st.sampled_from("▁_ aé")
_count = st.integers(0, 3)
KINDS = {
    "BPE": st.builds(decoders.BPE, _marker),
    "ByteLevel": st.builds(decoders.ByteLevel, add_prefix_space=st.booleans()),
    "ByteFallback": st.just(decoders.ByteFallback()),
    "WordPiece": st.builds(decoders.WordPiece, _marker, st.booleans()),
    "Metaspace": st.builds(
        decoders.Metaspace, _character, st.sampled_from(["always", "first", "never"]), st.booleans()
    ),
    "CTC": st.builds(decoders.CTC, _marker, _marker, st.booleans()),
    "Replace": st.builds(decoders.Replace, _marker, _marker),
    "Strip": st.builds(decoders.Strip, _character, _count, _count),
    "Fuse": st.just(decoders.Fuse()),
}
_single = st.one_of(*KINDS.values())
_flat = st.builds(decoders.Sequence, st.lists(_single, max_size=4))
KINDS["Sequence"] = _flat | st.builds(decoders.Sequence, st.lists(_single | _flat, max_size=3))
any_decoder = _single | KINDS["Sequence"]
