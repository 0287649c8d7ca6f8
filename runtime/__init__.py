"""Private. Compiled functions, saving and loading, the eager tape and the checks."""
