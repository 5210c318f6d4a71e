"""More cases in the form of operator_cases.py: sampling, recurrence, transforms, ranking and what is decomposed."""

import torch
import torch.nn.functional as F
import torchvision

BOXES = torch.tensor([[0, 0.5, 1.0, 6.0, 5.5], [1, -1.0, 2.0, 9.5, 8.0], [0, 3.0, 3.0, 3.2, 3.1]])
GROUPS = torch.tensor([[0, 2, 0, 1], [0, 2, 1, 1], [2, 0, 0, 1]])
TOKENS, OFFSETS = torch.tensor([1, 2, 0, 2, 1]), torch.tensor([0, 2, 2])
MATRIX, IMAGE = (3, 4), (2, 3, 6, 7)


def recurrent(x, state, w_input, w_hidden, bias):
    def weights(gates, directions):
        return [w_input[: 3 * gates], w_hidden[: 3 * gates], bias[: 3 * gates], bias[-3 * gates :]] * directions

    return (
        torch.lstm(x, (state, state * 2), weights(4, 2), True, 1, 0.0, False, True, False),
        torch.gru(x.transpose(0, 1), state, weights(3, 2), True, 2, 0.0, False, False, True),
        torch.rnn_tanh(x, state[:1], weights(1, 1), True, 1, 0.0, False, False, False)[0],
        torch.lstm_cell(x[0], (state[0], state[1]), *weights(4, 1)),
    )


def spectra(x):
    window = torch.hann_window(12)
    frames = torch.stft(x, 16, 4, 12, window, return_complex=True)
    return (
        frames.abs() ** 2,
        torch.istft(frames * (0.5 + 1j), 16, 4, 12, window, length=50),
        torch.view_as_real(torch.fft.rfft(x, n=1030, norm="ortho")),
        torch.fft.irfft2(torch.fft.rfft2(x).conj(), s=(2, 49)),
        torch.fft.fftshift(torch.fft.ifft(x)).imag,
    )


def rotary(x, angles):
    turned = torch.view_as_complex(x.reshape(3, 2, 2)) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(1)


def backward_operators(x, weight, g):
    aten = torch.ops.aten
    return (
        aten.convolution_backward(g, x, weight, [4], [2, 2], [0, 0], [1, 1], False, [0, 0], 1, [True, True, True]),
        aten.avg_pool2d_backward(g[:, :3], x, [3, 3], [2, 2], [0, 0], False, True, None),
    )


def flash_attention(query, key, g):
    aten, operands = torch.ops.aten, (query, key, key.flip(2))
    out, logarithm = aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, True)
    with torch.no_grad():
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(g, *operands, out, logarithm, 0.0, True)
        slopes = aten.silu_backward(g, query), aten.gelu_backward(g, query), aten.mish_backward(g, query)
    return out, logarithm, gradients, slopes


LAYER_CASES = {
    "grid_sample": (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, aligned)
            for mode, padding, aligned in (
                ("bilinear", "zeros", False),
                ("nearest", "border", True),
                ("bicubic", "reflection", False),
            )
        ],
        IMAGE,
        (2, 3, 4, 2),
    ),
    "volumes": (
        lambda x, weight, grid: (
            F.conv3d(x, weight, stride=(1, 2, 1), padding=1),
            F.conv_transpose3d(x, weight, stride=2, output_padding=1),
            F.max_pool3d(x, 2),
            F.adaptive_avg_pool3d(x, (2, 3, 2)),
            F.interpolate(x, scale_factor=1.5, mode="trilinear"),
            F.grid_sample(x, grid, align_corners=False),
        ),
        (1, 2, 4, 5, 4),
        (2, 2, 2, 3, 2),
        (1, 2, 2, 3, 3),
    ),
    "regions": (
        lambda x, offsets, weight: (
            torchvision.ops.roi_align(x, BOXES, (2, 3), 0.8, 2, aligned=True),
            torchvision.ops.roi_align(x, BOXES, 2),
            torchvision.ops.deform_conv2d(x, offsets, weight, stride=2),
        ),
        IMAGE,
        (2, 8, 3, 3),
        (4, 3, 2, 2),
    ),
    "patches": (
        lambda x: (
            F.fold(F.unfold(x, (2, 3), padding=1, stride=2), (6, 7), (2, 3), padding=1, stride=2),
            F.interpolate(x, size=(4, 3), mode="bilinear", antialias=True),
            F.interpolate(x, size=(9, 4), mode="bicubic", antialias=True),
            F.interpolate(x, size=(4, 3), mode="area"),
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7)),
        ),
        IMAGE,
    ),
    "recurrent": (recurrent, (4, 2, 3), (2, 2, 3), (12, 3), (12, 3), (12,)),
    "einsum": (
        lambda x, y: (
            torch.einsum("bij,bkj->bik", x, y),
            torch.einsum("...ii->...i", x),
            torch.einsum("bij,bkj,bil", x, y, x),
        ),
        (2, 3, 3),
        (2, 4, 3),
    ),
    "spectra": (spectra, (2, 50)),
    "rotary": (rotary, MATRIX, (3, 2)),
    "sort": (
        lambda x: (
            x.median(1),
            x.kthvalue(2, 0),
            x.cummax(1),
            x.logcumsumexp(1),
            torch.searchsorted(x[0].sort()[0], x),
        ),
        MATRIX,
    ),
    "scatter_reduce": (
        lambda x, y: [
            x.scatter_reduce(0, GROUPS, y, reduction, include_self=reduction != "amin")
            for reduction in ("mean", "prod", "amax", "amin")
        ],
        MATRIX,
        MATRIX,
    ),
    "bags": (lambda x: [F.embedding_bag(TOKENS, x, OFFSETS, mode=mode) for mode in ("sum", "mean", "max")], MATRIX),
    "special": (lambda x: (x.erfc(), x.tanh().erfinv(), (x.abs() + 0.5).lgamma(), x.hypot(x[0])), MATRIX),
    "linalg": (
        lambda x: (torch.linalg.solve(x[:, :3] + 4 * torch.eye(3), x), x[:, 1:].det(), torch.cdist(x, x[:2] + 1)),
        MATRIX,
    ),
    "backward_operators": (backward_operators, IMAGE, (4, 3, 3, 3), (2, 4, 2, 3)),
    "flash_attention": (flash_attention, (2, 4, 3, 8), (2, 2, 5, 8), (2, 4, 3, 8)),
    "decomposed": (
        lambda x: (F.softshrink(x), F.cosine_similarity(x, x.flip(0)), torch.diag_embed(x), torch.kron(x, x[:2, :2])),
        MATRIX,
    ),
}
