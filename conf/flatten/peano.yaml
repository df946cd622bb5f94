# Peano's curve of 3x3 serpentines.
name: peano
