"""The kernels of the `triton` back end. Private: `fastclip._backends.triton` launches them."""
