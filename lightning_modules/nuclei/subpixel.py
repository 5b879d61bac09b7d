"""A U-Net decoder block for inference that convolves its coarse map before upsampling it.

After nearest-neighbour upsampling by 2, a 3x3 window covers only 2x2 distinct cells. Four 2x2 kernels on the coarse
map, one per sub-pixel position, therefore give the same sums with four ninths of the multiplications.
"""

import torch
from torch import Tensor, nn

# For the two positions along an axis that lie between the same two cells: which of the three taps fall on each cell.
_TAPS = torch.tensor([[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])


class SubpixelMerge(nn.Module):
    """Replaces a decoder block, with equal outputs.

    Args:
        block: Has fused batch norms. Its first layer reads the coarse channels, and then `fine_channels` more.
    """

    def __init__(self, block: nn.Sequential, fine_channels: int) -> None:
        super().__init__()
        first, *rest = block
        assert isinstance(first, nn.Conv2d)
        weight, outputs = first.weight.detach(), first.out_channels
        on_coarse, on_fine = weight[:, :-fine_channels], weight[:, -fine_channels:]
        taps = _TAPS.to(weight.device)
        subpixel_kernels = torch.einsum("pay,qbx,oiyx->pqoiab", taps, taps, on_coarse).flatten(0, 2)
        self.coarse = nn.Conv2d(on_coarse.shape[1], 4 * outputs, 2, padding=1, bias=False)
        self.coarse.weight = nn.Parameter(subpixel_kernels.contiguous(memory_format=torch.channels_last))
        self.fine = nn.Conv2d(fine_channels, outputs, 3, padding=1)
        self.fine.weight = nn.Parameter(on_fine.contiguous(memory_format=torch.channels_last))
        self.fine.bias = first.bias
        self.rest = nn.Sequential(*rest)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Map (B, C, h, w) and (B, F, 2 h, 2 w) to (B, outputs, 2 h, 2 w)."""
        sums = self.coarse(coarse).permute(0, 2, 3, 1)  # (B, h + 1, w + 1, 2 2 outputs)
        batch, height, width, _ = sums.shape
        sums = sums.reshape(batch, height, width, 2, -1).transpose(2, 3).reshape(batch, 2 * height, 2 * width, -1)
        return self.rest(self.fine(fine).add_(sums[:, 1:-1, 1:-1].permute(0, 3, 1, 2)))
