defaults:
  - predict_schema
  - plain_hydra
  - _self_
  - override hydra/job_logging: none

hydra:
  help:
    template: |
      Run a trained model on a picture, or on all the pictures in a folder.

      Example:
        localformer-predict checkpoint=runs/mine/last.pt images=photos out=labels.csv

      Settings:

      $CONFIG
