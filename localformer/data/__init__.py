"""Where images come from, the order in which they are drawn, and their augmentation."""
