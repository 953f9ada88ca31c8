"""The targets that run or render a layer or a program. `dispatch` runs one from torch."""
