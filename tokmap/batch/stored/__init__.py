"""Batches as pickles, Arrow tables and files. What one release stores, every later one opens."""
