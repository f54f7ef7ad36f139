"""Spelling variants of a category."""

import re
import unicodedata
from os.path import commonprefix

import numpy as np

from .columns import CategoricalColumn
from .finding import Finding

# Heuristics. Codes such as "Aa" and "AA" differ by case on purpose, and names such as
# "Iceland" and "Ireland" by one letter.
MIN_WORD_LENGTH = 3
MIN_TYPO_LENGTH = 5
MIN_TYPO_RATIO = 20
# A transposition rarely gives another word, so shorter words are matched.
MIN_TRANSPOSITION_LENGTH = 4
# Punctuation elsewhere has a meaning, as in "A-", "1.5" and "<50".
WORD_SEPARATOR = re.compile(r"(?<=[a-z])[-. ]+(?=[a-z])|(?<=[a-z])\.$")
# Other scripts use combining marks to tell letters apart.
LATIN_ACCENT = re.compile("(?<=[a-z])[\u0300-\u036f]+")


def find_spelling_variants(column: CategoricalColumn, column_index: int) -> list[Finding]:
    """Flag the cells whose level is a less frequent spelling of another level."""
    counts = np.bincount(column.codes[column.codes >= 0])
    spellings = [normalize_spelling(level) for level in column.levels]
    keys = [WORD_SEPARATOR.sub("", spelling) for spelling in spellings]
    code_by_key: dict[str, int] = {}
    for code in np.argsort(-counts, kind="stable"):
        code_by_key.setdefault(keys[code], int(code))
    code_by_spelling = {spellings[code]: code for code in code_by_key.values()}

    canonical_codes = {}
    for code, level in enumerate(column.levels):
        canonical = code_by_key[keys[code]]
        is_word = len(level.strip()) >= MIN_WORD_LENGTH
        is_padded = level.strip() == column.levels[canonical].strip()
        is_rare = counts[code] * MIN_TYPO_RATIO <= counts[canonical]
        if canonical != code and (is_word or is_padded or is_rare):
            canonical_codes[code] = canonical
    canonical_codes |= match_typos(code_by_spelling, counts)

    findings = []
    for position in np.flatnonzero(np.isin(column.codes, list(canonical_codes))):
        code = column.codes[position]
        canonical = canonical_codes[code]
        log_odds = np.log1p(counts[canonical] / counts[code])
        expected = column.levels[canonical]
        findings.append(Finding(position, column_index, expected, "spelling", log_odds))
    return findings


def normalize_spelling(level: str) -> str:
    """Remove the differences in case, accents and spacing."""
    text = LATIN_ACCENT.sub("", unicodedata.normalize("NFD", level.casefold()))
    return " ".join(text.replace("_", " ").split())


def match_typos(code_by_spelling: dict[str, int], counts: np.ndarray) -> dict[int, int]:
    """Map rare levels to a frequent level at edit distance 1.

    A column of names has many rare levels, some of them similar by chance, so nothing is
    matched if most levels occur under 5 times and have no match.
    """
    frequent = [item for item in code_by_spelling.items() if counts[item[1]] >= MIN_TYPO_RATIO]
    if len(code_by_spelling) > 1000:
        return {}
    matches = {}
    for spelling, code in code_by_spelling.items():
        for frequent_spelling, frequent_code in frequent:
            if counts[frequent_code] < MIN_TYPO_RATIO * counts[code]:
                break
            if is_typo(spelling, frequent_spelling):
                matches[code] = frequent_code
                break
    unmatched_counts = [counts[code] for code in code_by_spelling.values() if code not in matches]
    return matches if np.median(unmatched_counts) >= 5 else {}


def is_typo(spelling: str, reference: str) -> bool:
    """Test for one inserted, deleted, replaced or transposed letter inside a long word."""
    prefix = commonprefix([spelling, reference])
    suffix = commonprefix([spelling[len(prefix) :][::-1], reference[len(prefix) :][::-1]])
    typed = spelling[len(prefix) : len(spelling) - len(suffix)]
    intended = reference[len(prefix) : len(reference) - len(suffix)]
    word = prefix.split(" ")[-1] + intended + suffix[::-1].split(" ")[0]
    if not (typed + word).isalpha():
        return False
    if len(typed) == 2 and typed == intended[::-1]:
        return len(word) >= MIN_TRANSPOSITION_LENGTH
    return len(word) >= MIN_TYPO_LENGTH and max(len(typed), len(intended)) == 1
