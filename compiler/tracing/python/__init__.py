"""Running the user's Python so that the trace sees its calls, reads and writes."""
