# Z-order.
name: morton
