"""From a tape of torch's operators to a program's values."""
