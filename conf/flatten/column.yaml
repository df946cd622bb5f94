# Column by column, top to bottom.
name: column
