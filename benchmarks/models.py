"""Models written once for both libraries: each function takes `torch` or `jflow` as `lib`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any


def mlp(lib: ModuleType, sizes: Sequence[int] = (64, 128, 128, 10)) -> Any:
    """Linear layers of the given widths with ReLU between them."""
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        layers += [lib.nn.Linear(fan_in, fan_out), lib.nn.ReLU()]
    return lib.nn.Sequential(*layers[:-1])


def resnet(
    lib: ModuleType, depths: Sequence[int], *, bottleneck: bool, num_classes: int = 1000, width: int = 64
) -> Any:
    """A ResNet with `depths[i]` blocks in stage i and the usual state-dict keys."""
    nn = lib.nn

    def conv(fan_in: int, fan_out: int, size: int, stride: int = 1) -> Any:
        return nn.Conv2d(fan_in, fan_out, size, stride=stride, padding=size // 2, bias=False)

    def shortcut(fan_in: int, fan_out: int, stride: int) -> Any:
        if stride == 1 and fan_in == fan_out:
            return None
        return nn.Sequential(conv(fan_in, fan_out, 1, stride), nn.BatchNorm2d(fan_out))

    class BasicBlock(nn.Module):
        def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
            super().__init__()
            self.conv1, self.bn1 = conv(fan_in, fan_out, 3, stride), nn.BatchNorm2d(fan_out)
            self.conv2, self.bn2 = conv(fan_out, fan_out, 3), nn.BatchNorm2d(fan_out)
            self.relu = nn.ReLU(inplace=True)
            self.downsample = shortcut(fan_in, fan_out, stride)

        def forward(self, x: Any) -> Any:
            out = self.relu(self.bn1(self.conv1(x)))
            out = self.bn2(self.conv2(out))
            identity = x if self.downsample is None else self.downsample(x)
            out += identity
            return self.relu(out)

    class Bottleneck(nn.Module):
        def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
            super().__init__()
            narrow = fan_out // 4
            self.conv1, self.bn1 = conv(fan_in, narrow, 1), nn.BatchNorm2d(narrow)
            self.conv2, self.bn2 = conv(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
            self.conv3, self.bn3 = conv(narrow, fan_out, 1), nn.BatchNorm2d(fan_out)
            self.relu = nn.ReLU(inplace=True)
            self.downsample = shortcut(fan_in, fan_out, stride)

        def forward(self, x: Any) -> Any:
            out = self.relu(self.bn1(self.conv1(x)))
            out = self.relu(self.bn2(self.conv2(out)))
            out = self.bn3(self.conv3(out))
            identity = x if self.downsample is None else self.downsample(x)
            out += identity
            return self.relu(out)

    block, expansion = (Bottleneck, 4) if bottleneck else (BasicBlock, 1)
    channels = [width, *(width * expansion * 2**stage for stage in range(4))]

    def stage(index: int) -> Any:
        fan_in, fan_out = channels[index : index + 2]
        first = block(fan_in, fan_out, 2 if index else 1)
        return nn.Sequential(first, *(block(fan_out, fan_out, 1) for _ in range(depths[index] - 1)))

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv1, self.bn1 = conv(3, width, 7, 2), nn.BatchNorm2d(width)
            self.relu = nn.ReLU(inplace=True)
            self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
            self.layer1, self.layer2, self.layer3, self.layer4 = map(stage, range(4))
            self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
            self.fc = nn.Linear(channels[-1], num_classes)

        def forward(self, x: Any) -> Any:
            x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
            x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
            return self.fc(lib.flatten(self.avgpool(x), 1))

    return ResNet()


def resnet18(lib: ModuleType, **options: int) -> Any:
    """ResNet-18; `options` are `resnet`'s `num_classes` and `width`."""
    return resnet(lib, (2, 2, 2, 2), bottleneck=False, **options)


def resnet50(lib: ModuleType, **options: int) -> Any:
    """ResNet-50; `options` are `resnet`'s `num_classes` and `width`."""
    return resnet(lib, (3, 4, 6, 3), bottleneck=True, **options)


def gpt(
    lib: ModuleType,
    *,
    vocabulary: int = 65,
    context: int = 64,
    layers: int = 2,
    heads: int = 4,
    width: int = 64,
    dropout: float = 0.0,
    fused_attention: bool = False,
) -> Any:
    """A decoder-only transformer with tied embeddings, from (batch, time) tokens to logits."""
    nn = lib.nn
    head_width = width // heads

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Linear(width, 3 * width)
            self.projection = nn.Linear(width, width)
            self.dropout = nn.Dropout(dropout)
            self.register_buffer("visible", lib.tril(lib.ones(context, context)), persistent=False)

        def forward(self, x: Any) -> Any:
            batch, time, _ = x.shape
            query, key, value = (
                part.view(batch, time, heads, head_width).transpose(1, 2)
                for part in self.qkv(x).split(width, dim=2)
            )
            if fused_attention:
                mixed = nn.functional.scaled_dot_product_attention(
                    query, key, value, dropout_p=dropout * self.training, is_causal=True
                )
            else:
                scores = query @ key.transpose(-2, -1) / math.sqrt(head_width)
                scores = scores.masked_fill(self.visible[:time, :time] == 0, -math.inf)
                mixed = self.dropout(nn.functional.softmax(scores, dim=-1)) @ value
            return self.dropout(self.projection(mixed.transpose(1, 2).contiguous().view(batch, time, width)))

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.attention_norm, self.attention = nn.LayerNorm(width), Attention()
            self.mlp_norm = nn.LayerNorm(width)
            self.mlp = nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
            )

        def forward(self, x: Any) -> Any:
            x = x + self.attention(self.attention_norm(x))
            return x + self.mlp(self.mlp_norm(x))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
            self.dropout = nn.Dropout(dropout)
            self.blocks = nn.ModuleList([Block() for _ in range(layers)])
            self.norm = nn.LayerNorm(width)
            self.head = nn.Linear(width, vocabulary, bias=False)
            self.tokens.weight = self.head.weight

        def forward(self, tokens: Any) -> Any:
            positions = lib.arange(tokens.shape[1], device=tokens.device)
            x = self.dropout(self.tokens(tokens) + self.positions(positions))
            for block in self.blocks:
                x = block(x)
            return self.head(self.norm(x))

    return GPT()
