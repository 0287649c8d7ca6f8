"""The back end that writes PyTorch's tensor code. It shares the NumPy back end's statements, loops and interface."""
