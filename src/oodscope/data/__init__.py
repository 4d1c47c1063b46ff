"""Files and in-memory data as batches."""
