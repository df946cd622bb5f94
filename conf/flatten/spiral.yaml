# Clockwise, from the top left inwards.
name: spiral
