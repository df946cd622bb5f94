defaults:
  - features_schema
  - plain_hydra
  - _self_
  - override hydra/job_logging: none

hydra:
  help:
    template: |
      Write a ViT's patch features, as one [C, h, w] array for each image. Nothing is cropped.
      method is tiles, windows or full. docs/large-images.md compares them.

      Examples:
        localformer-features checkpoint=hf:facebook/dinov2-small images=maps out=features previews=true
        localformer-features checkpoint=hf:facebook/dinov2-small images=maps out=features method=windows longest_side=1120

      It writes only over its own earlier output, unless overwrite=true is given.

      Settings:

      $CONFIG
