"""The census by PyTorch's own operations, for tensors and devices that the kernels do not take."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from ._native import Census

# Within these, the squares of the largest values can be summed in fp32.
SMALLEST, LARGEST = 2.0**-40, 2.0**40


class Other(NamedTuple):
    position: int
    measured: torch.Tensor  # Strided, and real.
    counted: bool  # In the norm.


def census_of_others(others: list[Other], multiplier: float) -> Census:
    """What the kernels would find. It waits once for each device, unless a value is unusual."""
    plain: dict[tuple[torch.device, torch.dtype], list[Other]] = defaultdict(list)
    found: list[tuple[Other, Census]] = []
    for other in others:
        tensor = other.measured
        if tensor.numel() == 0:
            continue
        if type(tensor) is torch.Tensor and tensor.element_size() in (2, 4, 8):
            plain[tensor.device, tensor.dtype].append(other)
        else:
            found.append((other, _value_by_value(other, multiplier)))
    for (_, dtype), alike in plain.items():
        tensors = [other.measured for other in alike]
        wide = torch.promote_types(dtype, torch.float32)
        peaks = _peaks(tensors).to(wide)
        norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))
        limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
        for other, (peak, norm) in zip(alike, torch.stack([peaks, norms], 1).tolist(), strict=True):
            usual = peak == 0 or SMALLEST <= peak <= LARGEST
            if usual and math.isfinite(norm) and peak * multiplier <= limit:
                census = Census()
                census.max_abs, census.sum_squares = peak, norm**2
            else:
                census = _value_by_value(other, multiplier)
            found.append((other, census))
    total = Census()
    for other, census in found:
        census.sum_squares *= other.counted
        total = total.merge(census)
    return total


def _peaks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude in each, or NaN."""
    if tensors[0].is_cpu:  # Where the norm takes ten times as long.
        ends = torch.stack([end for each in tensors for end in torch.aminmax(each)])
        return ends.view(-1, 2).abs().amax(1)
    return torch.stack(torch._foreach_norm(tensors, math.inf))


def _value_by_value(other: Other, multiplier: float) -> Census:
    values = other.measured.reshape(-1).float()
    finite = values.isfinite()
    results = values * multiplier
    if other.measured.element_size() == 2:
        results = results.to(other.measured.dtype)
    offends = ~results.isfinite()
    magnitudes = values.abs().masked_fill(~finite, 0)
    census = Census()
    census.max_abs = peak = float(magnitudes.max())
    if peak > 0:
        # A power of two that is normal in fp32, and brings the largest value near 1.
        factor = 2.0 ** max(-126, min(-math.frexp(peak)[1], 126))
        census.sum_squares = float((magnitudes * factor).square().sum()) / factor**2
    if bool(offends.any()):
        census.positive_inf = int((values == math.inf).sum())
        census.negative_inf = int((values == -math.inf).sum())
        census.nan = int(values.isnan().sum())
        census.overflowing = int((offends & finite).sum())
        census.first = other.position, int(offends.to(torch.uint8).argmax())
    return census
