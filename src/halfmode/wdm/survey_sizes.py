"""Block bootstrap of mock surveys from a pool of lenses.

Each block's likelihood terms are summed once, so that memory does not grow with the pool.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

SURVEYS_PER_SIZE = 50
MAX_BLOCK_COUNT = 200
MAX_POOL_SIZE = 1_000_000
_TARGET_SHARD_SIZE = 100


@dataclass(frozen=True)
class SurveySizes:
    """A pool of `block_count` blocks of `block_size` lenses. `blocks_per_survey` has one entry per survey size."""

    block_size: int
    block_count: int
    blocks_per_survey: Sequence[int]

    @classmethod
    def from_pool_size(cls, pool_size: int, sizes: Sequence[int] | None) -> Self:
        """Choose blocks that divide every survey size in `sizes`. A survey holds at most a quarter of the pool."""
        if not 40 <= pool_size <= MAX_POOL_SIZE:
            raise InputError(f"pool is {pool_size}; it must be from 40 to {MAX_POOL_SIZE:,} lenses")
        block_size = (math.gcd(*sizes, 10) if sizes else 10) * math.ceil(pool_size / 10 / MAX_BLOCK_COUNT)
        block_count = pool_size // block_size
        max_survey_blocks = block_count // 4
        max_survey_size = max_survey_blocks * block_size
        if sizes and not all(0 < size <= max_survey_size and size % block_size == 0 for size in sizes):
            raise InputError(
                f"sizes is {list(sizes)}; with a pool of {pool_size:,}, sizes must be multiples of {block_size} "
                f"up to {max_survey_size:,}"
            )
        if block_count > 2 * MAX_BLOCK_COUNT:
            raise InputError(
                f"pool is {pool_size:,}; sizes that are not multiples of 10 need a pool of at most "
                f"{2 * MAX_BLOCK_COUNT * block_size:,}"
            )
        if sizes:
            blocks_per_survey = sorted({size // block_size for size in sizes})
        else:
            blocks_per_survey = [count for count in (1, 3, 10, 30) if 1.5 * count <= max_survey_blocks]
            blocks_per_survey.append(max_survey_blocks)
        return cls(block_size, block_count, blocks_per_survey)

    @property
    def sizes(self) -> list[int]:
        """The lens count of each survey size."""
        return [count * self.block_size for count in self.blocks_per_survey]

    def map_shards[Result](self, function: Callable[[range], Result], task: str, threads: int | None) -> list[Result]:
        """Apply `function` in parallel to shards of the pool's lens indices. Each shard is a whole number of blocks."""
        indices = range(self.block_count * self.block_size)
        shard_size = max(1, _TARGET_SHARD_SIZE // self.block_size) * self.block_size
        shards = [indices[start : start + shard_size] for start in indices[::shard_size]]
        results = []
        with threadpool_limits(1, "blas"), report_progress(task, len(shards)) as update_progress:
            for result in Workers(threads).map(function, shards):
                results.append(result)
                update_progress(len(results))
        return results

    def sum_blocks(self, terms: np.ndarray, shard: range) -> np.ndarray:
        """Sum `terms` (the valid lenses of `shard`, …) into (the blocks of `shard`, …)."""
        return np.stack([block.sum(0) for block in np.array_split(terms, len(shard) // self.block_size)])

    def draw_block_multiplicities(self, survey_block_count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (surveys, blocks): how often each block occurs in surveys of `survey_block_count` blocks."""
        return rng.multinomial(survey_block_count, np.full(self.block_count, 1 / self.block_count), SURVEYS_PER_SIZE)


def estimate_required_lens_count(target: float, sizes: Sequence[int], medians: np.ndarray) -> int | None:
    """Interpolate in ln `sizes` for the lens count at which `medians` reaches `target`. None if no size does."""
    running_maximum = np.maximum.accumulate(medians)
    return round(np.exp(np.interp(target, running_maximum, np.log(sizes)))) if running_maximum[-1] >= target else None


def format_required_lens_count(lens_count: int | None, sizes: Sequence[int]) -> str:
    """Format a result of `estimate_required_lens_count`, as a bound if it is outside the range of `sizes`."""
    if lens_count is None:
        return f"more than {sizes[-1]:,}"
    return f"{lens_count:,} or fewer" if lens_count == sizes[0] else f"{lens_count:,}"
