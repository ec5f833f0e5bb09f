import cv2
import numpy as np
import pytest
from PIL import Image

from mbaops.data.dataset import open_for_scoring
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.errors import InputError
from mbaops.models import ModelConfig

BLACK, RED, GREEN = (0, 0, 0), (200, 0, 0), (0, 180, 40)


@pytest.fixture
def put_masks(put):
    def write(*masks, suffix="png", **options):
        for index, mask in enumerate(masks):
            put(f"images/{index}.png")
            put(f"masks/{index}.{suffix}", mask, **options)

    return write


@pytest.mark.parametrize("class_file", [None, "ground\ncrack\n", "crack\n"])
@pytest.mark.parametrize("white", [255, (255, 255, 255)])
def test_0_and_255_are_two_classes(put, put_masks, stripes, opened, labels_of, white, class_file):
    put_masks(stripes(np.multiply(white, 0), white))
    if class_file:
        put("classes.txt", class_file)
    dataset = opened()
    assert len(dataset.scheme.names) == 2
    assert labels_of(dataset) == [0, 1] * 4


def test_palette_masks_give_ids(put_masks, stripes, opened, labels_of):
    put_masks(stripes(0, 1, 15, 255), palette=list(range(255, -1, -1)) * 3)
    assert labels_of(opened()) == [0, 1, 15, IGNORED] * 2


def test_equal_channels_are_ids(put_masks, stripes, opened, labels_of):
    put_masks(stripes((0, 0, 0), (2, 2, 2), (1, 1, 1), (255, 255, 255)))
    assert labels_of(opened()) == [0, 2, 1, IGNORED] * 2


def test_sixteen_bit_ids(put_masks, stripes, opened, labels_of):
    put_masks(stripes(255, 299))
    assert labels_of(opened(classes=300)) == [255, 299] * 4


@pytest.mark.parametrize("alpha", [(), (255,)])
def test_colours_are_mapped(put, put_masks, stripes, opened, labels_of, alpha):
    put_masks(stripes(BLACK + alpha, RED + alpha), stripes(GREEN + alpha), stripes(BLACK + alpha))
    assert labels_of(opened(), "0.png") == [0, 2] * 4
    put("classes.csv", "name,r,g,b\nrose,200,0,0\nleaf,0,180,40\nsoil,0,0,0\n")
    dataset = opened()
    assert labels_of(dataset, "0.png") == [2, 0] * 4
    assert labels_of(dataset, "2.png") == [2] * 8
    assert dataset.scheme.palette == (RED, GREEN, BLACK)


@pytest.mark.parametrize("has_class_file", [False, True])
def test_a_stray_colour_is_named_with_its_file(put, put_masks, stripes, opened, has_class_file):
    smudged = stripes(BLACK, RED)
    smudged[3, 3] = (1, 1, 1)
    put_masks(stripes(BLACK, RED), smudged)
    if has_class_file:
        put("labelmap.txt", "soil:0,0,0::\nrose:200,0,0::\n")
    with pytest.raises(InputError, match=r"1\.png: colour \(1, 1, 1\)"):
        opened()


@pytest.mark.parametrize(("value", "classes"), [(7, 3), (200, None)])
def test_a_label_above_the_class_count(put_masks, stripes, opened, value, classes):
    put_masks(stripes(0, 1, 2), stripes(0, value))
    with pytest.raises(InputError, match=rf"1\.png: value {value}"):
        opened(classes=classes)


def test_masks_of_1_mixed_with_masks_of_255_are_ambiguous(put_masks, stripes, opened):
    put_masks(stripes(0, 1), stripes(0, 255))
    with pytest.raises(InputError, match="--ignore 255"):
        opened()


def test_an_ignored_id_keeps_its_place_but_is_not_scored(put_masks, stripes, opened, labels_of):
    put_masks(stripes(0, 1, 2, 2))
    dataset = opened(ignore=0)
    assert labels_of(dataset) == [IGNORED, 1, 2, 2] * 2
    assert dataset.scheme.scored.tolist() == [False, True, True]


def test_jpeg_masks_must_be_black_and_white(put_masks, stripes, opened, labels_of):
    put_masks(stripes(0, 255), suffix="jpg")
    assert labels_of(opened()) == [0, 1] * 4
    put_masks(stripes(0, 3), suffix="jpg")
    with pytest.raises(InputError, match="export masks as PNG"):
        opened()


def test_all_problems_are_named_at_once(put, put_masks, stripes, opened):
    put_masks(*[stripes(0, 1)] * 3, np.zeros((4, 8)))
    photo = put("images/1.png", np.random.default_rng(0).integers(0, 256, (8, 8, 3)))
    photo.write_bytes(photo.read_bytes()[:120])
    put("images/lonely.png")
    put("images/2.jpg")
    with pytest.raises(InputError) as raised:
        opened()
    for complaint in ("1.png: cannot be read", "lonely.png: has no mask", "3.png: the mask is 8x4"):
        assert complaint in str(raised.value)
    assert "2.jpg: shares its name" in str(raised.value)


class TestExifRotation:
    @pytest.fixture
    def rotated(self, put):
        """Writes a photo that is bright where its class is 1, and returns that mask as stored."""

        def write(orientation):
            mask = np.zeros((16, 32), np.uint8)
            mask[:8, :8] = 1
            exif = Image.Exif()
            exif[274] = orientation
            put("images/a.jpg", mask * 255, exif=exif)
            return mask

        return write

    @staticmethod
    def is_aligned(dataset):
        image, labels = dataset.load(dataset.splits["train"][0])
        return np.array_equal(image[..., 0] > 128, labels == 1)

    @pytest.mark.parametrize("turns", [0, -1])
    def test_the_size_tells_how_the_mask_was_drawn(self, put, rotated, opened, turns):
        put("masks/a.png", np.rot90(rotated(6), turns))
        assert self.is_aligned(opened())

    @pytest.mark.parametrize(("turns", "policy"), [(0, "stored"), (2, "upright")])
    def test_a_half_turn_needs_the_option(self, put, rotated, opened, turns, policy):
        put("masks/a.png", np.rot90(rotated(3), turns))
        with pytest.raises(InputError, match=r"a\.jpg: has an EXIF rotation"):
            opened()
        assert self.is_aligned(opened(exif=policy))


def test_a_mask_per_class_may_overlap(put, stripes, opened, labels_of):
    for name in "ab":
        put(f"images/{name}.png")
        put(f"masks/cat/{name}.png", stripes(255, 255, 0, 0))
    put("masks/dog/a.png", stripes(1, 0))
    dataset = opened()
    assert (dataset.task, dataset.scheme.names) == ("multilabel", ("cat", "dog"))
    assert labels_of(dataset, "a.png")[:4] == [[1, 1], [1, 0], [0, 1], [0, 0]]
    assert labels_of(dataset, "b.png")[:4] == [[1, 0], [1, 0], [0, 0], [0, 0]]


def test_ordinary_masks_can_be_read_as_multilabel(put_masks, stripes, opened, labels_of):
    put_masks(stripes(0, 1, 255))
    assert labels_of(opened(multilabel=True))[:3] == [[1, 0], [0, 1], [IGNORED, IGNORED]]


@pytest.mark.parametrize("class_file", [None, "id,name,rgb\n0,a,#000000\n1,b,#00b428\n2,c,#c80000"])
@pytest.mark.parametrize(
    ("first", "second"), [(BLACK + RED + GREEN, BLACK + GREEN + RED), (BLACK + RED, BLACK + GREEN)]
)
def test_palettes_numbered_file_by_file_are_read_by_colour(
    put, stripes, opened, labels_of, first, second, class_file
):
    for name, palette in (("a", first), ("b", second)):
        put(f"images/{name}.png")
        put(f"masks/{name}.png", stripes(*range(len(palette) // 3)), palette)
    if class_file:
        put("classes.csv", class_file)
    dataset = opened()
    assert (labels_of(dataset, "a.png")[:2], labels_of(dataset, "b.png")[:2]) == ([0, 2], [0, 1])


def test_a_palette_of_greys_that_an_optimiser_made(put, put_masks, stripes, opened, labels_of):
    put_masks(stripes(0, 1), palette=(0, 0, 0, 3, 3, 3))
    put("classes.txt", "a\nb\nc\nd")
    assert labels_of(opened())[:2] == [0, 3]


def test_two_tools_may_paint_the_same_ids_differently(put, stripes, opened, labels_of):
    for name, palette in (("a", BLACK + RED + RED + RED), ("b", BLACK + GREEN + GREEN + GREEN)):
        put(f"images/{name}.png")
        put(f"masks/{name}.png", stripes(0, 1), palette)
    assert labels_of(opened(), "b.png")[:2] == [0, 1]


def test_a_class_files_colours_outrank_its_order_but_not_its_ids(put, stripes, opened, labels_of):
    put("images/a.png")
    put("masks/a.png", stripes(0, 1, 2), BLACK + GREEN + RED)
    put("classes.csv", "soil,0,0,0\nfruit,200,0,0\nleaf,0,180,40")
    assert labels_of(opened())[:3] == [0, 2, 1]
    put("classes.csv", "0,soil,0,0,0\n1,fruit,200,0,0\n2,leaf,0,180,40")
    with pytest.raises(InputError, match=r"a\.png: the index 1 .* different classes"):
        opened()


def test_a_palette_is_read_by_the_colours_of_training(
    put_masks, stripes, opened, labels_of, tmp_path
):
    put_masks(stripes(BLACK, GREEN, RED))
    model = ModelConfig("espnet", 3, metadata={"data": opened().record()})
    put_masks(stripes(0, 1, 2), palette=RED + BLACK + GREEN)
    assert labels_of(open_for_scoring(tmp_path, "all", model, DataOptions()))[:3] == [2, 0, 1]


def test_specks_do_not_turn_white_into_void(put, opened):
    mask = np.zeros((64, 64))
    mask[:32], mask[40, :3] = 255, 2
    put("images/a.png", np.zeros((64, 64)))
    put("masks/a.png", mask)
    with pytest.raises(InputError, match=r"a\.png: a few pixels hold 2"):
        opened()
    assert len(opened(ignore=255).scheme.names) == 3


def test_erased_paint_is_not_taken_for_a_label(put, stripes, opened, labels_of):
    put("images/a.png")
    put("masks/a.png", stripes([*BLACK, 0], [*RED, 255], [*BLACK, 255]))
    assert labels_of(opened())[:3] == [0, 1, 0]
    put("masks/a.png", stripes([*BLACK, 0], [*RED, 255], [*RED, 0]))
    with pytest.raises(InputError, match=r"a\.png: the colour \(200, 0, 0\).* transparent"):
        opened()


def test_ignore_names_a_grey_among_colours(put, stripes, opened, labels_of):
    put("images/a.png")
    put("masks/a.png", stripes(BLACK, RED, (255, 255, 255)))
    assert labels_of(opened(ignore=255))[:3] == [0, 1, IGNORED]


@pytest.mark.parametrize("paint", [(255,), (0,), BLACK])
def test_labels_that_only_transparency_shows_are_refused(put_masks, stripes, opened, paint):
    put_masks(stripes(0, 255), stripes((*paint, 0), (*paint, 255)))
    with pytest.raises(InputError, match=r"1\.png: .* transparent"):
        opened()


def test_white_is_not_void_where_black_is_the_only_other_value(put, put_masks, stripes, opened):
    put_masks(stripes(0, 255))
    put("classes.txt", "background\nroad\nkerb")
    with pytest.raises(InputError, match="only 0 and 255"):
        opened()
    assert len(opened(ignore=255).scheme.names) == 3


def test_a_depth_map_is_over_the_limit_of_classes(put, opened):
    put("images/a.png", np.zeros((70, 70)))
    put("masks/a.png", np.arange(4900).reshape(70, 70))
    with pytest.raises(InputError, match=r"a\.png: has 4,900 values"):
        opened()


def test_colours_count_toward_the_limit_of_classes(put_masks, stripes, opened, monkeypatch):
    monkeypatch.setattr("mbaops.data.deduction.MAX_CLASSES", 2)
    put_masks(stripes(BLACK, RED), stripes(BLACK, GREEN))
    with pytest.raises(InputError, match=r"3 colours, over the limit"):
        opened()


DISC = (np.hypot(*np.mgrid[-32:32, -30:34]) < 20).astype(np.uint8)


@pytest.mark.parametrize("kind", ["blurred", "jpeg", "png of a jpeg"])
def test_soft_edges_of_binary_masks_are_sharpened(put, opened, kind):
    put("images/a.png", DISC)
    if kind == "blurred":
        put("masks/a.png", cv2.GaussianBlur(DISC * 255, (5, 5), 0))
    else:
        jpeg = put("masks/a.jpg", np.dstack([DISC * 255] * 3), quality=60)
    if kind == "png of a jpeg":
        put("masks/a.png", Image.open(jpeg))
        jpeg.unlink()
    dataset = opened()
    assert (dataset.load(dataset.splits["train"][0])[1] != DISC).mean() < 0.005


@pytest.mark.parametrize("third", [40, 128, 210, (255, 0, 0)])
def test_a_small_third_class_in_a_jpeg_is_refused(put, opened, third):
    mask = np.dstack([np.pad(DISC * 255, 16)] * 3)
    mask[:18, :18] = third
    put("images/a.png", mask)
    put("masks/a.jpg", mask, quality=90)
    with pytest.raises(InputError, match="export masks as PNG"):
        opened()


def test_blends_between_several_classes_are_no_classes(put, opened):
    mask = np.kron([[0, 100], [200, 0]], np.ones((16, 16))).astype(np.uint8)
    put("images/a.png", mask)
    put("masks/a.png", cv2.blur(mask, (3, 3)))
    with pytest.raises(InputError, match="smoothed"):
        opened()


def test_a_number_for_each_cell_is_refused_or_made_binary(put_masks, opened, labels_of):
    cells = np.arange(1, 65).reshape(8, 8)
    put_masks(*(cells * (cells <= count) for count in (5, 9, 20)))
    with pytest.raises(InputError, match="--binary"):
        opened()
    assert labels_of(opened(binary=True), "2.png")[:4] == [1, 1, 1, 0]


def test_what_is_ignored_is_shown(put, put_masks, stripes, opened):
    put_masks(stripes(0, 1, 2, 2))
    put("classes.txt", "metal\ncrack\nvoid")
    assert any("value 2, 50.00%" in note and "'void'" in note for note in opened().notes)


@pytest.mark.parametrize(
    ("values", "names"),
    [((0, 1), ("0", "1")), ((0, 255), ("0", "255")), ((0, 3, 8, 11), ("Sky", "Building"))],
)
def test_known_names_are_only_for_the_known_labels(put, stripes, opened, values, names):
    put("images/0001TP_1.png")
    put("masks/0001TP_1.png", stripes(*values))
    assert opened().scheme.names[:2] == names


@pytest.mark.parametrize(
    ("name", "can_mirror"),
    [("left_arm", False), ("upperRightLeg", False), ("l_eye", False), ("copyright", True)],
)
def test_classes_of_one_side_are_not_mirrored(put, put_masks, stripes, opened, name, can_mirror):
    put_masks(stripes(0, 1))
    put("classes.txt", f"background\n{name}")
    assert opened().can_mirror == can_mirror
