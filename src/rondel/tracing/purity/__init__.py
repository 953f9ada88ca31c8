"""A fused step is not called at every time step, so it may do nothing but compute.

`guard.py` runs the step's Python and stops it before its first side effect. `bytecode.py` knows
which instructions can have one, and `natives.py` which native functions have none.
"""
