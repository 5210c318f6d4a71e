"""Seeded graphs with odd shapes, views, mixed dtypes and shared values.

Every value is a small whole number, so every runtime must give exactly the same results.
"""

import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 5, 7, 17)
DTYPES = (torch.float32, torch.float32, torch.float32, torch.int32, torch.int64, torch.float16, torch.bool)
MOST_ELEMENTS = 20_000


class RandomGraph(torch.nn.Module):
    """Makes the same choices on every call, which depend only on the seed and on shapes and dtypes."""

    def __init__(self, seed, steps=25):
        super().__init__()
        self.seed, self.steps = seed, steps
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape = [chance.choice(SIZES[:4]), *(chance.choice(SIZES) for _ in range(chance.randint(1, 3)))]
        dtypes = torch.float32, chance.choice(DTYPES)
        self.inputs = tuple(torch.randint(-3, 4, shape, generator=generator).to(dtype) for dtype in dtypes)
        self.weights = torch.nn.Buffer(torch.randint(-2, 3, (MOST_ELEMENTS,), generator=generator).float())

    def forward(self, first, second):
        grower = Grower(random.Random(self.seed), [first, second], self.weights)
        for _ in range(self.steps):
            grower.grow()
        return *grower.values[-3:], *(grower.any() for _ in range(3))


class Grower:
    def __init__(self, chance, values, weights):
        self.chance, self.values, self.pool = chance, values, weights

    def any(self):
        return self.values[max(self.chance.randrange(len(self.values)) for _ in range(2))]

    def axis(self, x):
        return self.chance.randrange(x.dim())

    def partner(self, x):
        return self.chance.choice([y for y in (x, *self.values) if y.shape == x.shape])

    def weights(self, *shape):
        count = torch.Size(shape).numel()
        return self.pool.repeat(count // MOST_ELEMENTS + 1)[:count].view(shape)

    def grow(self):
        rule = self.chance.choice([self.view, self.view, self.pointwise, self.pointwise, self.move, self.layer])
        y = rule(self.any())
        if y.numel() <= MOST_ELEMENTS and 1 <= y.dim() <= 5:
            self.values.append(y)

    def one_of(self, *ways):
        return self.chance.choice(ways)()

    def view(self, x):
        axis, pick = self.axis(x), self.chance.randrange
        return self.one_of(
            lambda: x.permute(self.chance.sample(range(x.dim()), x.dim())),
            lambda: x[(slice(None),) * axis + (slice(pick(x.shape[axis]), None, pick(1, 3)),)],
            lambda: x.select(axis, pick(x.shape[axis])),
            lambda: x.flatten(max(axis - 1, 0), axis),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.unsqueeze(axis).expand(*x.shape[:axis], pick(1, 4), *x.shape[axis:]),
        )

    def pointwise(self, x):
        other, number = self.partner(x), x.float() if x.dtype == torch.bool else x
        if self.chance.random() < 0.3:
            other = other.narrow(self.axis(x), 0, 1)
        return self.one_of(
            lambda: (number + other).clamp(-9, 9),
            lambda: (number * other).clamp(-9, 9),
            lambda: number.maximum(other.to(number.dtype)),
            lambda: (1 - number.abs()).clamp(min=-9),
            lambda: number.relu(),
            lambda: number > other,
            lambda: torch.where(other != 0, x, self.partner(x)),
            lambda: x.to(self.chance.choice(DTYPES)),
        )

    def move(self, x):
        axis, pick = self.axis(x), self.chance.randrange
        number = x.int() if x.dtype == torch.bool else x

        def written():
            y = x.clone()
            y.narrow(axis, pick(x.shape[axis]), 1).copy_(self.partner(x).narrow(axis, 0, 1))
            return y

        return self.one_of(
            lambda: torch.cat([x, self.partner(x)], axis),
            lambda: x.flip(axis),
            lambda: x.roll(pick(3), axis),
            lambda: x.index_select(axis, self.weights(pick(1, 5)).long() % x.shape[axis]),
            lambda: F.pad(number, (pick(3), pick(2)), value=pick(2)),
            lambda: number.amax(axis, keepdim=pick(2) == 0),
            lambda: x.float().sum(axis, keepdim=pick(2) == 0).clamp(-9, 9),
            lambda: x.long().cumsum(axis).clamp(-9, 9),
            written,
        )

    def layer(self, x):
        x, pick, size = x.float(), self.chance.randint, self.chance.choice(SIZES)
        if x.dim() == 3 and pick(0, 1):
            x = x[None]
        if x.dim() != 4:
            return self.one_of(
                lambda: F.linear(x, self.weights(size, x.shape[-1]), self.weights(size)),
                lambda: x @ self.partner(x).float().transpose(-1, max(x.dim() - 2, 0)),
            ).clamp(-9, 9)
        # An even kernel keeps Winograd, which rounds, out.
        channels, side = x.shape[1], pick(1, 2)
        return self.one_of(
            lambda: F.conv2d(x, self.weights(size, channels, side, side), self.weights(size), pick(1, 2), side - 1),
            lambda: F.conv2d(x, self.weights(channels, 1, 3, 3), None, pick(1, 2), 1, groups=channels),
            lambda: F.conv_transpose2d(x, self.weights(channels, size, 2, 2), None, pick(1, 2)),
            lambda: F.max_pool2d(x, 3, pick(1, 2), 1),
        ).clamp(-9, 9)
