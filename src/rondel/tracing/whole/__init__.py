"""A whole model, which maps a sequence, to one step.

It is traced as a cell is, with its steps in the place of a cell's rows. So what would mix rows
looks ahead, unless it is one of the operations that look only back, which become states.
"""
