defaults:
  - export_schema
  - plain_hydra
  - _self_
  - override hydra/job_logging: none

hydra:
  help:
    template: |
      Write a trained model in a form that other programs open, and check it against the run.

      Examples:
        localformer-export checkpoint=runs/mine out=my_model format=hub
        localformer-export checkpoint=runs/mine out=my_model.onnx format=onnx
        localformer-export checkpoint=runs/my_segmenter out=my_segmenter.onnx format=onnx

      It writes only over its own earlier output, unless overwrite=true is given.

      Settings:

      $CONFIG
