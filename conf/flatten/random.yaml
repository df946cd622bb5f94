# A fixed shuffle, as a control.
name: random
