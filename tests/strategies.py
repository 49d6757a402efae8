"""Text that is hard on tokenizers."""

from hypothesis import strategies as st

FRAGMENTS = [
    *["the", "Fox", "snowboarders", "don't", "21st", "3.14", "e", "A", "I", "x"],
    *[" ", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u2003", "\u3000", "\u2581"],
    *[
        ".",
        ",",
        '."',
        "''",
        "``",
        "'",
        "!",
        "x’s",
        "a'll",
        "so--",
        "a,\u0338",
        "<",
        ">",
        "[",
        "]",
        "#",
        "##",
        "—",
        "…",
        "´",
        "½",
    ],
    *["\u0301", "\u0323", "\u0338", "\u0651\u0650", "é", "É", "İ", "ß", "ﬁ", "Ａ", "ﷺ", "Σ"],
    *["猫", "の", "龘", "ｶﾞ", "한", "\u1112\u1161\u11ab", "ㄱㅏ", "के", "লো", "น้ำ", "\u0600", "мир"],
    *["😀", "👩\u200d💻", "🇩🇪", "❤\ufe0f", "👍🏽", "☃", "§", "\U00013000", "\U000e0100"],
    *["\x00", "\x01", "\x04", "\x7f", "\x85", "\u200b", "\u200d", "\ufeff", "\ufffd", "\u00ad"],
    *["[SEP]", "[CLS]", "[MASK]", "[UNK]", "<s>", "</s>", "<unk>", "<mask>", "<|endoftext|>"],
    *["<|im_end|>", "<|user|>"],
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"),
    max_size=14,
).map("".join)
