# Diagonal by diagonal, from the top left.
name: diagonal
