"""`jax/train.jax`: the original's forward pass in training mode, as a pure function that jax can differentiate.

`in_child` imports jax. The rest imports torch.
"""
