"""Files in, shards out."""
