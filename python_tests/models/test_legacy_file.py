import os
from collections import Counter

import numpy as np
import pytest
import torch

from mbaops.errors import InputError
from mbaops.models.weight_files import read_checkpoint


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_views_types_and_a_training_checkpoint(tmp_path):
    whole = torch.randn(4, 6)
    state = torch.nn.BatchNorm2d(3).state_dict(keep_vars=True)
    state |= {"whole": whole, "view": whole[1:, ::2].T, "half": whole.half(), "none": whole[:0] + 1}
    content = {"model_state": state, "best_score": np.float64(0.7), "groups": [{"lr": 0.1}]}
    content["scheduler"] = [Counter([3, 5]), {1}, whole.shape, whole.device]
    found = read_checkpoint(save_legacy(content, tmp_path / "old.pth"))
    torch.testing.assert_close(found, dict(state), rtol=0, atol=0)


def test_no_code_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"holds a Python object \(\w+\.mkdir\)"):
        read_checkpoint(save_legacy({"weight": MakesAFolder()}, tmp_path / "old.pth"))
    assert not (tmp_path / "made").exists()


def test_a_cut_file_is_refused(tmp_path):
    path = save_legacy({"weight": torch.randn(100)}, tmp_path / "old.pth")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=r"damaged.*ends early"):
        read_checkpoint(path)
