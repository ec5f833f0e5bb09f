import pytest

from mbaops.errors import InputError
from mbaops.models import MODEL_NAMES
from mbaops.training.optimizer import learning_rate
from mbaops.training.settings import given_settings, recipe_names, resolve


def config_from(source=None, **overrides):
    return resolve(given_settings(source, {"data": "somewhere"} | overrides))


def test_flags_beat_the_file_which_beats_the_defaults(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(
        b"\xef\xbb\xbfmodel: espnet\r\nweight_decay: 1e-3\r\nbatch: 2\r\nepochs: 9\r\n"
    )
    config = config_from(path, batch="4", steps=7, class_weights="1,2.5")
    assert (config.lr, config.weight_decay, config.batch) == (0.015, 1e-3, 4)
    assert (config.steps, config.epochs, config.class_weights) == (7, None, (1, 2.5))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("stepz: 3", "unknown setting 'stepz'; did you mean 'steps'"),
        ("steps: many", "steps must be int"),
        ("steps: 0", "steps must be at least 1"),
        ("lr: .nan", "lr must be"),
        ("scale: [2, 1]", "least scale"),
        ("loss: dice+l2", "no loss 'l2'"),
        ("loss: -1*dice", "factor is a positive number"),
        ("optimizer: lion", "one of 'adamw'"),
        ("batch: [", r"run\.yaml"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, line, complaint):
    (tmp_path / "run.yaml").write_text(line)
    with pytest.raises(InputError, match=complaint):
        config_from(tmp_path / "run.yaml", model="espnet")


def test_only_a_new_espnet_gets_dice_rare_crops_and_averaging():
    def recipe(source=None, model="espnet", **overrides):
        config = config_from(source, model=model, **overrides)
        return config.loss, config.class_weights, config.rare_crops, config.ema

    assert recipe() == ("cross_entropy+2*dice", "none", 0.5, 0.998)
    assert recipe(loss="focal")[:2] == ("focal", "auto")
    assert recipe(init_from="x") == recipe(model="mpfanet") == ("cross_entropy", "auto", 0, 0)
    for name in ("espnet-cityscapes", "espnet-dbaspp-voc"):
        assert recipe(name) == ("cross_entropy", "log", 0, 0)


def test_every_recipe_resolves():
    assert {config_from(name).model for name in recipe_names()} == set(MODEL_NAMES) - {
        "deeplabv3plus_wide"
    }
    with pytest.raises(InputError, match="mba-aspp-voc"):
        config_from("no-such-recipe")


def test_the_papers_schedules():
    assert learning_rate(config_from("mba-aspp-voc"), 30_000, 661) == pytest.approx(0.00536, 1e-3)
    stepped = [learning_rate(config_from("googlenet-cifar100"), s, 10) for s in (399, 400)]
    assert stepped == pytest.approx([0.1, 0.01])
