"""Batch, Encoding and the operations on them."""
