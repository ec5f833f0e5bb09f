from contextlib import closing

import numpy as np
import pytest

from mbaops.data import cache
from mbaops.data.annotations import MaskFile
from mbaops.data.samples import Sample
from mbaops.errors import InputError


def test_samples_are_decoded_once_until_the_cache_is_full(put, stripes, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    mask = MaskFile(put("mask.png", stripes(1, 300)))
    kept, dropped = (Sample(name, put(name), mask) for name in ("a.png", "b.png"))
    with closing(cache.DecodedCache()) as decoded:
        expected = decoded.read(kept, "auto")
        decoded.read(dropped, "auto")
        mask.path.unlink()
        image, values = decoded.read(kept, "auto")
        assert np.array_equal(image.bands, expected[0].bands)
        assert np.array_equal(values, expected[1]) and image.bands.flags.writeable
        with pytest.raises(InputError):
            decoded.read(dropped, "auto")
