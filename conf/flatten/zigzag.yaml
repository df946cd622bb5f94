# Row by row, as every ViT reads its patches.
name: zigzag
