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
        localformer-predict checkpoint=runs/mine/last.pt images=pets out=labels.csv top_k=3
        localformer-predict checkpoint=hf:facebook/dinov2-small images=pets features=features.npy
        localformer-predict checkpoint=runs/my_segmenter images=streets out=predictions

      It writes only over its own earlier output, unless overwrite=true is given.

      Settings:

      $CONFIG
