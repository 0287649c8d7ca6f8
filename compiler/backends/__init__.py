"""From optimised graphs to source text. The modules here serve both back ends."""
