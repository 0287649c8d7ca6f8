"""What looks into a compiled function: the check, the report, the profiler and the diagnosis."""
