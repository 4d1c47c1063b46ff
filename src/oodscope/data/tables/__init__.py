"""Tables: from any format to rows, from rows to the columns that matter, and from those to batches."""
