"""A number for each frame of a recording, or several: `regress --per-frame`."""
