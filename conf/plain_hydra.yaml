# A run keeps its own config and log, so Hydra writes none and leaves the working folder alone.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:runs_dir,runs}/.sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ""
  hydra_logging: # Hydra's own news, without that of every other library
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
      hydra_plugins:
        level: INFO
