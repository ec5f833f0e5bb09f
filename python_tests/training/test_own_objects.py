"""Runs on the user's own model, Datasets and transform."""

import inspect
import random
from copy import deepcopy
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from PIL import Image

import mbaops
from mbaops.errors import InputError
from mbaops.training.config import TrainConfig
from mbaops.training.curves import cap_branches
from mbaops.training.initial_model import model_to_fine_tune
from mbaops.training.train import resume
from python_tests.training.runs import logged, same_weights, small_net, weights_in

FUNCTION = "python_tests.training.runs:small_net"


def pairs(data, split):
    return [
        tuple(np.array(Image.open(data / kind / split / path.name)) for kind in ("images", "masks"))
        for path in sorted((data / "images" / split).iterdir())
    ]


class Noisy(torch.utils.data.Dataset):
    class_names = ("ground", "disc", "triangle", "ring")

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return shifted(*self.items[index])


def shifted(image, mask):
    shift = random.randrange(9), np.random.randint(9) + int(torch.randint(9, ()))
    return np.roll(image, shift, (0, 1)), np.roll(mask, shift, (0, 1))


def test_datasets_train_as_their_folder_does(run, data):
    def tensors(split):
        return [
            (torch.from_numpy(image).permute(2, 0, 1) / 255, torch.from_numpy(mask).long())
            for image, mask in pairs(data, split)
        ]

    from_files = run("files", model=small_net())
    from_items = run("items", model=small_net(), data=(tensors("train"), tensors("val")))
    assert same_weights(from_files / "last", from_items / "last")


def test_random_datasets_and_transforms_resume_exactly(run, data):
    def given():
        return {"model": small_net(), "data": Noisy(pairs(data, "train")), "transform": shifted}

    whole, folder = run("whole", steps=4, workers=1, **given()), run(horizon=4, **given())
    for left_out, cause in [("data", "pass them"), ("transform", "pass it"), ("model", "model=")]:
        with pytest.raises(InputError, match=cause):
            resume(folder, steps=4, **{k: v for k, v in given().items() if k != left_out})
    objects = given()
    resume(folder, steps=4, verbose=False, **objects)
    assert same_weights(whole / "last", folder / "last")
    scores = mbaops.evaluate(objects["model"], objects["data"]).to_json()
    assert (scores["images"], scores["class_names"]) == (1, list(Noisy.class_names))
    assert scores["miou"] == float(logged(folder)[-1]["miou"])


def test_a_model_gets_normalised_tensors_as_they_were(run, data):
    items = [
        (torch.from_numpy(image).permute(2, 0, 1) / 127.5 - 1, mask)
        for image, mask in pairs(data, "val")
    ]
    with pytest.raises(InputError, match=r"seems to be normalised.*normalized=\(mean, std\)"):
        run(model=small_net(), data=items)
    model, seen = small_net(), []
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0]) if model.training else None)
    plain = {"scale": (1, 1), "flip": False, "color": 0, "batch": 1}
    run(model=model, data=(items[:1], items[1:]), normalized=(0.5, 0.5), **plain)
    torch.testing.assert_close(seen[0][0], items[0][0])
    assert model.config.preprocessing.mean == (0.5, 0.5, 0.5)


def test_a_named_function_trains_resumes_and_is_fine_tuned(run, tmp_path):
    named = {"model": FUNCTION, "options": {"norm": False}}
    whole, folder = run("whole", steps=3, **named), run(horizon=3, **named)
    with pytest.raises(InputError, match="Name the function"):
        resume(folder, steps=3)
    # A run's folder may come from anyone, so a function that it names is never called.
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"model": FUNCTION}))
    with pytest.raises(InputError, match="Name the function"):
        resume(folder, steps=3)
    with pytest.raises(InputError, match="Name the function"):
        mbaops.train(folder / "config.yaml", out=tmp_path / "repeated")
    resume(folder, steps=3, model=FUNCTION, verbose=False)
    assert same_weights(whole / "last", folder / "last")
    tuned = run("tuned", init_from=whole / "last", model=FUNCTION, options={}, steps=1)
    assert logged(tuned)[0]["miou"] == logged(whole)[-1]["miou"]


def test_a_module_is_trained_in_place_and_comes_back_unpatched(run):
    model = small_net()
    kinds = [type(layer) for layer in model]
    folder = run(model=model)
    assert all(type(layer) is kind for layer, kind in zip(model, kinds, strict=True))
    torch.testing.assert_close(dict(model.state_dict()), weights_in(folder / "last"))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert logged(run("again", model=model))[0]["miou"] == logged(folder)[-1]["miou"]


@pytest.mark.parametrize(("white", "names"), [(1, None), (255, ("ground", "shape"))])
def test_a_model_of_one_logit_learns_the_foreground_of_binary_masks(run, data, white, names):
    items = Noisy([(image, (mask > 0) * np.uint8(white)) for image, mask in pairs(data, "train")])
    items.class_names = names
    settings = {"data": items, "lr": 0.1, "horizon": 21, "rare_crops": 0.5}
    folder = run(model=small_net(1), steps=20, **settings)
    model = small_net(1)
    score = resume(folder, model=model, data=items, steps=21, verbose=False).best_score
    assert model.config.class_names == (names or ("0", "1"))[1:]
    found = mbaops.evaluate(mbaops.load(folder / "model", model), items).result.scores
    assert found.miou == score > 0.5
    assert found.support.item() < 32 * 32 / 2
    assert float(logged(run("tuned", model=model, data=items))[0]["miou"]) == score


def test_a_module_knows_the_classes_only_once_it_has_taken_a_step(run):
    class Fails(Callback):
        def on_train_batch_end(self, *_):
            raise KeyError

    ours, own = mbaops.create_model("espnet", 4, p=1, q=1), small_net()
    before = ours.config
    with pytest.raises(InputError, match="2 class weights"):
        run(model=ours, class_weights=[1, 2])
    assert ours.config == before
    with pytest.raises(KeyError):
        run(model=own, callbacks=Fails())
    assert own.config.class_names[1] == "disc"


def test_a_new_model_with_class_names_is_not_fine_tuned():
    model = mbaops.create_model("espnet", 2, p=1, q=1)
    model.config = replace(model.config, class_names=["road", "car"], palette=())
    assert model_to_fine_tune(None, model) is None
    model(torch.randn(2, 3, 16, 16))
    assert model_to_fine_tune(None, model) is model


def test_frozen_layers_and_tables_of_indices_stay_as_they_are(run):
    model = small_net()
    model[:2].requires_grad_(False)
    model[0].register_buffer("indices", torch.arange(5000))
    before = deepcopy(model[:2].state_dict())
    run(model=model, ema=0.9, steps=12)
    torch.testing.assert_close(model[:2].state_dict(), before, rtol=0, atol=0)


def test_settings_may_be_numpy_s_numbers_or_tensors(run):
    folder = run(model=small_net(), lr=np.logspace(-2, -1, 2)[0], class_weights=torch.ones(4))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert (config["lr"], config["class_weights"]) == (0.01, [1, 1, 1, 1])


@pytest.mark.parametrize("planes", [1, 3])
def test_arrays_may_have_their_channels_first(run, data, planes):
    last = [
        (image[:24], np.stack([mask[:24] == k + 1 for k in range(planes)], 2).astype(np.float32))
        for image, mask in pairs(data, "train")
    ]
    first = [{"image": i.transpose(2, 0, 1), "mask": m.transpose(2, 0, 1)} for i, m in last]
    one, other = (
        run(name, model=small_net(planes), data=items) / "last"
        for name, items in (("last", last), ("first", first))
    )
    assert same_weights(one, other)


class TwoHeads(torch.nn.Module):
    """Its logits are a sum, as those of torchvision's LR-ASPP are."""

    def __init__(self):
        super().__init__()
        self.low, self.high = torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        return self.low(x) + self.high(x)


def test_every_head_follows_classes_in_another_order(run, data):
    model, items = TwoHeads(), pairs(data, "train")
    turned = Noisy([(image, np.where(mask < 4, (mask + 3) % 4, mask)) for image, mask in items])
    turned.class_names = (*Noisy.class_names[1:], Noisy.class_names[0])
    run(model=model, data=Noisy(items))
    image = torch.randn(1, 3, 8, 8)
    before = model(image)
    run("turned", model=model, data=turned, lr=1e-9)
    assert model.config.class_names == turned.class_names
    torch.testing.assert_close(model(image), before.roll(-1, 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_trained_and_scored(run):
    model = small_net(norm=False)
    scripted = run("scripted", model=torch.jit.script(deepcopy(model)))
    torch.testing.assert_close(weights_in(scripted / "last"), weights_in(run(model=model) / "last"))


def test_one_of_our_networks_with_other_layers_is_the_users_own(run):
    def changed():
        model = mbaops.create_model("espnet", 4, p=1, q=1)
        model.norm8 = torch.nn.Identity()
        return model

    folder = run(model=changed(), steps=1)
    assert mbaops.load(folder / "model", changed()).config.is_custom


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": small_net(3)}, "3 output channels, but there are 4 classes"),
        ({"model": small_net(4, 5)}, "5 channels|3 channels"),
        ({"model": small_net}, "a name or a torch.nn.Module"),
        ({"model": small_net(), "backbone": "resnet18"}, "this one is built"),
        ({"model": small_net().bfloat16()}, "needs float32"),
        ({"model": small_net().requires_grad_(False)}, "is frozen"),
        ({"model": small_net().append(torch.nn.Softmax(1))}, "ends in a softmax"),
        ({"model": small_net(1).append(torch.nn.Sigmoid())}, "ends in a sigmoid"),
        ({"model": small_net(), "loss": torch.nn.CrossEntropyLoss()}, "names one of"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(run, tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        run(**given)
    assert not (tmp_path / "run").exists()


def test_help_shows_every_setting_with_its_default():
    parameters = inspect.signature(mbaops.train).parameters
    for name, default in asdict(TrainConfig()).items():
        assert parameters[name].default == default
        assert f"    {name}={default!r}: " in mbaops.train.__doc__


def test_the_cap_plot_names_the_branches_in_their_order():
    pyramid = mbaops.nn.MBAASPP(
        8, 8, (3,), 8, branches=["ppt_max", "carafe_avg"], transformer_channels=8
    )
    assert [*cap_branches(pyramid).values()] == [["1x1", "3x3, rate 3", "carafe_avg", "ppt_max"]]
