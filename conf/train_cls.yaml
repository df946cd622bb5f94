# Later entries win: a dataset brings its recipe, a nano model shortens it, SGD sets its own rate, and
# init= brings a recipe for fine-tuning.
defaults:
  - train_cls_schema
  - plain_hydra
  - _self_
  - dataset: imagenet
  - optional nano: null
  - flatten: zigzag
  - model: localformer_b16
  - optimizer: adamw # a nano takes muon where nano_optimizer/ has a recipe for it
  - init_recipe: none
  - experiment: null
  - launcher: local
  - override hydra/job_logging: none

task: classification
data_dir: ${oc.env:LOCALFORMER_DATA,data}

hydra:
  help:
    template: |
      Train an image classifier. Repeat a command to resume it.

      Examples:
        python train_cls.py model=localformer_nano dataset=digits
        python train_cls.py model=localformer_b16 flatten=hilbert data_dir=/datasets
        python train_cls.py model=localformer_nano dataset=folder dataset.root=my_images
        python train_cls.py -m model=vit_nano,localformer_nano dataset=digits seed=0,1,2
        python train_cls.py -m launcher=slurm flatten=zigzag,hilbert seed=0,1,2
        python train_cls.py model=localformer_b16 dataset=folder dataset.root=pets init=hf:google/vit-base-patch16-224
        python train_cls.py model=timm model.name=resnet18 dataset=cifar10

      Choices:
      ${choices:train_cls,model,flatten,dataset,optimizer,launcher,experiment}

      Settings, as this command line has them. Change one with key=value, as in train.epochs=10.
      localformer/config/schema.py says what each one means, and localformer/models/ has the model's switches.

      $CONFIG
