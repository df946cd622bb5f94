# Later entries win: a dataset brings its recipe, and a nano model shortens it.
defaults:
  - train_seg_schema
  - plain_hydra
  - _self_
  - dataset: ade20k
  - optional nano: null
  - flatten: zigzag
  - model: localformer_b16
  - optimizer: adamw # a nano takes muon where nano_optimizer/ has a recipe for it
  - init_recipe: none
  - experiment: null
  - launcher: local
  - override hydra/job_logging: none

task: segmentation
data_dir: ${oc.env:LOCALFORMER_DATA,data}

hydra:
  help:
    template: |
      Train UperNet for semantic segmentation. Repeat a command to resume it.

      Examples:
        python train_seg.py model=localformer_nano dataset=digit_scenes
        python train_seg.py model=localformer_nano dataset=seg_folder dataset.root=my_images dataset.num_classes=5
        python train_seg.py model=localformer_s14 init=hf:facebook/dinov2-small
        python train_seg.py -m launcher=slurm model=vit_b16,localformer_b16 init=hf:google/vit-base-patch16-224

      Choices:
      ${choices:train_seg,model,flatten,dataset,optimizer,launcher,experiment}

      Settings, as this command line has them. Change one with key=value, as in test.mode=slide.
      localformer/config/schema.py says what each one means, and localformer/models/ has the model's switches.

      $CONFIG
