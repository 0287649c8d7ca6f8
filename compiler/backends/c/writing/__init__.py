"""From steps to a tree of C, and from that to text."""
