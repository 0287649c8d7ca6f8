"""From a graph to steps over buffers."""
