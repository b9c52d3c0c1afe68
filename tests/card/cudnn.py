"""Keeps torch away from cuDNN, which talks to the driver in ways that the card does not simulate."""

import warnings

_libraries = []  # a kernel is registered for as long as its library lives


def stand_in():
    """Torch calls this at the end of its own import."""
    import torch
    from torch.utils._pytree import tree_map_only

    # Convolutions and RNNs then run as torch's own kernels, which give their matmuls to cuBLAS.
    torch.backends.cudnn.enabled = False

    def moved(tensors, device):
        def like(tensor):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

        return tree_map_only(torch.Tensor, like, tensors)

    def shapes_only(op):
        return lambda *args, **kwargs: moved(op(*moved(args, "meta"), **moved(kwargs, "meta")), "cuda")

    # Attention stays cuDNN's wherever torch picks that, as it does by default on an H100.
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"):
            library.impl(name, shapes_only(getattr(torch.ops.aten, name).default), "CUDA")
