defaults:
  - predict_schema
  - plain_hydra
  - _self_
  - override hydra/job_logging: none

hydra:
  help:
    template: |
      Run a trained model on an image, or on all the images in a folder.

      Examples:
        localformer-predict checkpoint=runs/mine/last.pt images=photos out=labels.csv
        localformer-predict checkpoint=runs/my_segmenter images=photos out=predictions

      Settings:

      $CONFIG
