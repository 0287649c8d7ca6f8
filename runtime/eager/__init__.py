"""Running op by op, on a tape."""
