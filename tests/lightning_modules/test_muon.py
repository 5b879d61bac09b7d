import pytest
import torch
from torch import nn

from dotseg.lightning_modules.muon import MuonAdamW, orthogonalise_matrix


def test_kernels_follow_torch_muon_and_other_parameters_follow_adamw():
    torch.manual_seed(0)
    conv = nn.Conv3d(4, 6, 3).to(memory_format=torch.channels_last_3d)
    kernel, bias = conv.weight.detach().flatten(1).clone(), conv.bias.detach().clone()
    optimizers = [
        MuonAdamW(conv, 0.1, 0.5),
        torch.optim.Muon([kernel], 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], 0.1, weight_decay=0.5),
    ]
    for _ in range(3):
        conv.weight.grad, conv.bias.grad = torch.randn_like(conv.weight), torch.randn(6)
        kernel.grad, bias.grad = conv.weight.grad.flatten(1).clone(), conv.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    torch.testing.assert_close(conv.weight.flatten(1), kernel, atol=0.008, rtol=0)
    torch.testing.assert_close(conv.bias, bias)


@pytest.mark.parametrize(("rows", "columns", "rank"), [(32, 432, 32), (32, 432, 1), (64, 27, 27)])
def test_gram_iteration_equals_newton_schulz_for_any_rank(rows, columns, rank):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) * torch.logspace(0, -4, rank) @ torch.randn(rank, columns)
    expected = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = expected @ expected.T
        expected = 3.4445 * expected + (-4.775 * gram + 2.0315 * gram @ gram) @ expected
    torch.testing.assert_close(orthogonalise_matrix(matrix), expected.float(), atol=1e-3, rtol=0)
