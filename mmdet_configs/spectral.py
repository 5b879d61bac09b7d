"""3x3 convolutions of many small, wide maps as products of spectra, for CPUs.

A convolution of a 14x14 map takes 1,764 products of channel matrices, and one of its 15x15 spectrum takes 360: half of
a real map's spectrum follows from the rest, and a complex product takes three real ones (Gauss). The transforms are
small matrices too, so autograd needs no help. Unlike Winograd's, they hardly amplify rounding, so bfloat16 will do.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# With fewer of either, the transforms cost more than they save.
_MIN_CHANNELS, _MIN_ROIS = 128, 48
# A complex product as three real ones: of each factor's real and imaginary part, and back to those of the result.
_GAUSS_INPUT_MATRIX = np.array([[1, 1], [1, 0], [0, 1]])
_GAUSS_KERNEL_MATRIX = np.array([[1, 0], [-1, 1], [1, 1]])
_GAUSS_OUTPUT_MATRIX = np.array([[1, 0, -1], [1, 1, 0]])


class _DftMatrices(NamedTuple):
    """The transforms for maps of side S, whose spectra have K independent rows and L = S + 1 columns."""

    forward_y: Tensor  # (2 K, S)
    forward_x: Tensor  # (K, 3 L, 2 S)
    kernel: Tensor  # (3 K L, 9)
    inverse_x: Tensor  # (K, 2 S, 3 L)
    inverse_y: Tensor  # (S, 2 K)


def should_use_spectral_conv(maps: Tensor) -> bool:
    """Return whether (R, C, H, W) maps are numerous and wide enough for the spectral convolution to be faster."""
    rois, channels, height, width = maps.shape
    return maps.is_cpu and rois >= _MIN_ROIS and channels >= _MIN_CHANNELS and height == width


def convolve_maps(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve (S, S, R, inputs) maps with a Conv2d's 3x3 `weight` and zero padding, giving (S, S, R, outputs)."""
    side, _, rois, inputs = maps.shape
    transforms, outputs = _build_dft_matrices(side), len(weight)
    rows = len(transforms.forward_x)

    partial_transform = transforms.forward_y @ maps.reshape(side, -1)
    spectra = torch.bmm(transforms.forward_x, partial_transform.view(rows, 2 * side, -1))
    kernels = transforms.kernel @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = torch.bmm(spectra.view(-1, rois, inputs), kernels.view(-1, inputs, outputs))
    partial_transform = torch.bmm(transforms.inverse_x, products.view(rows, -1, rois * outputs))
    return (transforms.inverse_y @ partial_transform.view(2 * rows, -1)).view(side, side, rois, outputs)


@cache
@torch.inference_mode(False)  # or a first call in prediction would leave tensors that training cannot use
def _build_dft_matrices(size: int) -> _DftMatrices:
    length = size + 1  # on a circle, one zero pads both ends
    waves = np.exp(-2j * np.pi * np.outer(np.arange(length), np.arange(size)) / length)  # (L, S)
    taps = np.exp(2j * np.pi * np.outer(np.arange(length), [-1, 0, 1]) / length)  # (L, 3)
    rows = np.arange(length // 2 + 1)
    mirrored = np.where(2 * rows % length == 0, 1, 2)  # each row counts for the one that is left out, too

    forward_y = _stack_real_imaginary(waves[rows]).transpose(1, 0, 2).reshape(-1, size)
    forward_x = np.einsum("gp,pqls->glqs", _GAUSS_INPUT_MATRIX, _to_real_matrix(waves)).reshape(3 * length, -1)
    kernel = np.einsum(
        "gp,pklyx->kglyx", _GAUSS_KERNEL_MATRIX, _stack_real_imaginary(np.einsum("ky,lx->klyx", taps[rows], taps))
    )
    inverse_x = (
        np.einsum("pqsl,qg->psgl", _to_real_matrix(waves.conj().T), _GAUSS_OUTPUT_MATRIX).reshape(2 * size, -1) / length
    )
    inverse_y = forward_y.T * mirrored.repeat(2) / length
    for_each_row = partial(np.tile, reps=(len(rows), 1, 1))
    matrices = forward_y, for_each_row(forward_x), kernel.reshape(-1, 9), for_each_row(inverse_x), inverse_y
    return _DftMatrices(*(torch.tensor(matrix, dtype=torch.float32).contiguous() for matrix in matrices))


def _stack_real_imaginary(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag])


def _to_real_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the (2, 2, ...) real form of a complex matrix, which acts on stacked real and imaginary parts."""
    return np.array([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
