"""The parts of the reader of series: its columns, its groups, its grid, and other layouts."""
