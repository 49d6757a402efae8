"""Packed UTF-8 texts, word boundaries and vocabularies."""
