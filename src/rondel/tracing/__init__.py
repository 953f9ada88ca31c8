"""From a torch module to a program. docs/architecture.md says how the parts work together."""
