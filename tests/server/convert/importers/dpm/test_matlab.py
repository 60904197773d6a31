import io

import numpy as np
import pytest

from roiserve.convert.importers.dpm import matlab
from roiserve.core.errors import ModelError


@pytest.mark.slow
def test_a_mat_file_that_crashes_or_swamps_its_reader_is_explained(tmp_path):
    from scipy.io import savemat  # which `make gpu-check` does without

    savemat(file := io.BytesIO(), {"model": {"weights": np.arange(4.0)}})
    whole, path = file.getvalue(), tmp_path / "a.mat"
    doubles, one_by_one = b"\x09\0\0\0\x20\0\0\0", b"\x01\0\0\0\x01\0\0\0"
    path.write_bytes(whole)
    assert matlab.load_variable(path, "model").weights.tolist() == [0, 1, 2, 3]
    for old, new, cause in (
        (doubles, b"\0" + doubles[1:], "its reader ended with SIGSEGV"),
        (one_by_one, b"\0\x40\0\0\0\x40\0\0", "it asks for more than 256 MiB"),
    ):
        path.write_bytes(whole.replace(old, new, 1))
        with pytest.raises(ModelError, match=f"damaged, or not a MATLAB file: {cause}"):
            matlab.load_variable(path, "model")
