"""A plain training script from timm's parts, with the model and the Muon recipe of `vit_nano` on CIFAR-10.

It imports nothing of ours. Its last line of output is the test top-1.
"""

import argparse

import torch
import torch.nn.functional as F
from timm.data import ImageDataset, create_loader
from timm.models.vision_transformer import VisionTransformer
from timm.optim import create_optimizer_v2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    for name in ("epochs", "seed", "batch-size", "workers"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("lr", "weight-decay", "warmup-epochs"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--precision", choices=("bf16", "fp32"), required=True)
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, test = (
        create_loader(
            ImageDataset(f"{given.root}/{split}"),
            (3, 32, 32),
            given.batch_size,
            is_training=split == "train",
            scale=(1, 1),
            ratio=(1, 1),
            color_jitter=0,
            crop_pct=1,
            mean=(0.4914, 0.4822, 0.4465),
            std=(0.2470, 0.2435, 0.2616),
            num_workers=given.workers,
            persistent_workers=given.workers > 0,
            device=device,
        )
        for split in ("train", "val")
    )
    model = VisionTransformer(
        32, 4, num_classes=10, global_pool="avg", embed_dim=64, depth=4, num_heads=2, mlp_ratio=2
    ).to(device)
    fallback = ("head.*", "pos_embed", "cls_token")
    optimizer = create_optimizer_v2(
        model, "nmuon", given.lr, given.weight_decay, 0.95, fallback_list=fallback
    )
    total, warmup = given.epochs * len(train), max(given.warmup_epochs * len(train), 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / warmup, (total - step) / max(total - warmup, 1))
    )
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=given.precision == "bf16")
    for _ in range(given.epochs):
        model.train()
        for images, labels in train:
            with autocast:
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad(), autocast:
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        print(f"{100 * hits.float().mean():.2f}", flush=True)


if __name__ == "__main__":
    main()
