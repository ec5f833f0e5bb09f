import pytest

from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models import create_model


def test_the_config_records_every_option():
    config = create_model("espnet", 3, q=1).config
    assert config.options == {"p": 2, "q": 1, "decoder": "cityscapes"}
    assert (config.task, config.class_names) == ("segmentation", ("0", "1", "2"))


@pytest.mark.parametrize(
    ("name", "classes", "options", "message"),
    [
        ("espnett", 3, {}, "did you mean 'espnet'.*mpfanet"),
        ("espnet", 3, {"decodr": "camvid"}, "no option 'decodr'.*did you mean 'decoder'"),
        ("espnet", 3, {"decoder": "voc"}, "decoder must be one of 'cityscapes', 'camvid'"),
        ("espnet", 3, {"q": "8"}, "q must be int"),
        ("espnet", 0, {}, "classes, got 0"),
    ],
)
def test_a_wrong_argument_is_named(name, classes, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, classes, **options)


def test_a_missing_library_gives_the_install_command():
    with pytest.raises(ImportError, match=r"absent_library.*pip install .*\[export\]"):
        require("export", "torch", "absent_library")
