"""The functions of gradfuse's own that a traced function may call."""
