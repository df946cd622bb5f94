"""Drawing: the one style, and the parts that figures share."""
