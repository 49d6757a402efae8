"""One module per engine: text to ids, and the piece table."""
