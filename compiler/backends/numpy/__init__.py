"""From optimised graphs to the text of a Python module."""
