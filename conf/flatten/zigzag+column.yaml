# Rows and columns in turn: the default of a scan.
name: zigzag+column
