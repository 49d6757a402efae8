"""Text to Batch."""
