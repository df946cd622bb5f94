"""Train a segmentation model: python train_seg.py model=localformer_b16 init=RUN"""

from localformer.cli.train_seg import main

if __name__ == "__main__":
    main()
