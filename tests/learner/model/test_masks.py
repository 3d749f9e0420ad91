"""FlexAttention's mask against the dense one."""

import pytest
import torch

from rljob.learner.model import masks
from rljob.learner.model.packing import build, plan
from tests.learner.helpers import (
    groups,
)


@pytest.mark.parametrize("picture", [False, True])
@pytest.mark.parametrize("window", [None, 50, 300])
def test_the_block_mask_shows_what_the_dense_mask_shows(window, picture):
    (branches,) = plan(groups(count=2, size=3, prompt=400, completion=300), 4096)
    pack = build(branches, width=2560)
    ends, positions = torch.from_numpy(pack.ends), torch.from_numpy(pack.positions)
    reach = torch.arange(2560)
    reach[100:300] = 299
    visibility = masks.Visibility(ends, positions, window, reach if picture else None)
    ours = masks.block_mask(visibility)
    visible = masks.dense_mask(torch.float32, visibility)[0, 0] == 0
    assert visible[100, 299] == picture
    tiles = visible.view(20, 128, 20, 128)

    def listed(counts, columns):
        blocks = torch.zeros(20, 20, dtype=torch.bool)
        for row in range(20):
            blocks[row, columns[0, 0, row, : counts[0, 0, row]].long()] = True
        return blocks

    full = listed(ours.full_kv_num_blocks, ours.full_kv_indices)
    partial = listed(ours.kv_num_blocks, ours.kv_indices)
    assert torch.equal(full, tiles.all(dim=(1, 3)))
    assert not (full & partial).any()
    needed = tiles.any(dim=(1, 3))
    assert not (needed & ~full & ~partial).any()
    if window is None:  # With one, a block in which a branch ends may be visited in vain.
        assert torch.equal(full | partial, needed)
