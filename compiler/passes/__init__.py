"""Pure functions from graph to graph. `pipeline` lists them in order."""
