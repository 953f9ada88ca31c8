"""A whole model, which maps a sequence, to one step.

It is traced as a cell is, with time in the place of a cell's batch. So what would mix sequences
looks ahead, unless it is one of the operations that look only back, which become states.
"""
