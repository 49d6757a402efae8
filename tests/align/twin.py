"""The span rules in plain Python: every byte that the model sees carries its origin."""

import unicodedata
from collections import namedtuple

import regex

from tokmap._kernels.common.flags import ADDED, SPECIAL
from tokmap.align.cluster_table import MAX_SPLIT_CHARS
from tokmap.align.walking import tables_of

Seen = namedtuple("Seen", "byte start end is_blank run")
JOINS = r"[\p{M}\p{Cn}\u200c\u200d\u0e33\u0eb3\u1160-\u11ff\u3131-\u318e\ud7b0-\ud7ff\uff9e-\uffdc]"
# SentencePiece goes by graphemes, so a sign before a letter can keep it from its accent.
PREPENDED = rf"(?:\p{{GCB=Prepend}}+(?=[^<\[]{JOINS}))?"


def is_blank(character):
    return regex.fullmatch(r"\p{White_Space}", character) is not None


def smallest_parts(cluster, normalize):
    if (
        b"".join(map(normalize, cluster)) == normalize(cluster)
        or normalize(cluster) == cluster.encode()
    ):
        return list(cluster) if normalize(cluster) != cluster.encode() else [cluster]
    for cut in range(1, len(cluster) if len(cluster) <= MAX_SPLIT_CHARS else 0):
        if normalize(cluster[:cut]) + normalize(cluster[cut:]) == normalize(cluster):
            return [cluster[:cut], *smallest_parts(cluster[cut:], normalize)]
    return [cluster]


def bytes_seen(match_rules, text):
    def normalize(part):
        return (
            match_rules.normalizer.normalize([part])[0] if match_rules.normalizer else part.encode()
        )

    choices = [regex.escape(each) for each in match_rules.barriers.strings if each in text]
    choices += [match_rules.joined.pattern] if match_rules.joined else []
    units, at = [], 0
    for cluster in regex.findall("|".join([*choices, f"{PREPENDED}(?s:.){JOINS}*"]), text):
        for part in smallest_parts(cluster, normalize):
            out, end = normalize(part), at + len(part.encode())
            if units and not out and all(unicodedata.category(c)[0] == "M" for c in part):
                units[-1] = (units[-1][0], end, units[-1][2], False)
            elif out == part.encode():
                for character in part:
                    encoded = character.encode()
                    units.append((at, at + len(encoded), encoded, True))
                    at += len(encoded)
            else:
                units.append((at, end, out, False))
            at = end
    seen, clusters = [], tables_of(match_rules)[1]
    for start, end, out, is_unchanged in units:
        offset = 0
        for character in out.decode(errors="surrogateescape"):
            run = clusters.runs[ord(character)] if clusters else 0
            for byte in character.encode(errors="surrogateescape"):
                origin = (start + offset, start + offset + 1) if is_unchanged else (start, end)
                seen.append(Seen(byte, *origin, is_blank(character), run))
                offset += 1
    return seen


def count_leading(data, value=32):
    return len(data) - len(data.lstrip(bytes([value])))


def align(match_rules, text, ids, trim):
    """Each token's byte span, and whether it is special."""
    seen, raw = bytes_seen(match_rules, text), text.encode()
    normalized = bytes(each.byte for each in seen)
    surfaces = [match_rules.surfaces[id_].tobytes() for id_ in ids]
    vocabulary = match_rules.vocabulary
    spans, special, at, reached = [], [], 0, 0

    def origin(position):
        return seen[position].start if position < len(seen) else len(raw)

    def after_whitespace(position):
        """That which an added token strips, which a typed marker is not."""
        is_stripped = [x.is_blank and raw[x.start : x.end] != "▁".encode() for x in seen]
        return [*is_stripped, False].index(False, position)

    def literal_start(index, position, earliest):
        if not vocabulary.flags[ids[index]] & ADDED:
            return -1
        literal = vocabulary.tokens[ids[index]].encode()
        latest = origin(position + count_leading(normalized[position:]))
        if ids[index] in match_rules.left_stripping_ids:
            latest = origin(after_whitespace(position))
        return raw.find(literal, earliest, latest + len(literal))

    for index, id_ in enumerate(ids):
        special.append(bool(vocabulary.flags[id_] & SPECIAL))
        start = literal_start(index, at, reached)
        if start >= 0:
            reached = start + len(vocabulary.tokens[id_].encode())
            spans.append([start, reached])
            at = sum(each.start < reached for each in seen)
            if id_ in match_rules.right_stripping_ids:
                at = after_whitespace(at) - normalized[at : after_whitespace(at)].endswith(b" ")
            continue
        spaces = count_leading(normalized[at:])
        if id_ == match_rules.unknown_id:
            special[-1] = False
            start = at + spaces
            at = start + 1
            while at < len(seen) and (
                normalized[at] & 0xC0 == 0x80
                or (
                    seen[at].run == seen[start].run > 1
                    and not ends_unknown(match_rules, ids, surfaces, index + 1, normalized[at:])
                    and not (index + 1 < len(ids) and literal_start(index + 1, at, origin(at)) >= 0)
                )
            ):
                at += 1
        else:
            wanted = count_leading(b"".join(surfaces[index:]))
            invented = min(max(wanted - spaces, 0), count_leading(surfaces[index]))
            start = at + max(spaces - wanted, 0)
            at = start + len(surfaces[index]) - invented
            assert normalized[start:at] == surfaces[index][invented:]
        covered = seen[start:at]
        solid = [i for i, each in enumerate(covered) if not each.is_blank]
        if trim and solid:
            covered = covered[solid[0] : solid[-1] + 1]
        spans.append([covered[0].start, covered[-1].end] if covered else [origin(at)] * 2)
        reached = max(reached, seen[at - 1].end if at else 0)
    return spans, special


def ends_unknown(match_rules, ids, surfaces, following, rest):
    if match_rules.whole_word_unknown or following == len(ids):
        return False
    return not match_rules.vocabulary.flags[ids[following]] & ADDED and rest.startswith(
        surfaces[following]
    )


def char_span(text, start, end):
    owners = [i for i, character in enumerate(text) for _ in character.encode()] + [len(text)]
    return [owners[start], owners[end - 1] + 1 if end > start else owners[start]]
