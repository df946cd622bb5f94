# The paper's curve.
name: hilbert
