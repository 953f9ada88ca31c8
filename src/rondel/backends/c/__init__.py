"""Writing a network as one header of C."""
