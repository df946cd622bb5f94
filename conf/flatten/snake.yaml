# Row by row, every second row backwards.
name: snake
