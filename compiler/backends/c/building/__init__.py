"""From C text to a loaded library. Saved modules get copies of this code."""
