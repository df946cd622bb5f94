"""Train a classifier: python train_cls.py model=localformer_b16 flatten=hilbert"""

from localformer.cli.train_cls import main

if __name__ == "__main__":
    main()
