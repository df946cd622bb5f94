"""Train a segmentation model: python train_seg.py model=localformer_b16 init=RUN"""

from localformer.cli.commands import train_seg

if __name__ == "__main__":
    train_seg()
