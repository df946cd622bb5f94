# Whole rows in a fixed random order, as a control.
name: shuffled_rows
