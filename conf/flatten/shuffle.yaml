# A random order that follows the run's seed, as a control.
name: shuffle
