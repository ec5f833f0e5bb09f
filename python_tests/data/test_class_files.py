import pytest

from mbaops.data.class_files import ClassEntry, read_class_file, read_outputs
from mbaops.errors import InputError
from mbaops.inference.results import ResultFolder
from mbaops.models import ModelConfig

NAMES = ["sky", "road sign", "forêt"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "sky\nroad sign\nforêt"),
        ("txt", "\ufeffsky\r\n\r\nroad sign  \r\nforêt\r\n\r\n"),
        ("txt", "0 sky\n2 forêt\n1 road sign\n"),
        ("txt", "0: sky\n1: road sign\n2: forêt\n"),
        ("txt", "Idx\tRatio\tTrain\tName\n0\t0.5\t9\tsky\n1\t0.3\t8\troad sign\n2\t0.2\t7\tforêt"),
        ("csv", "Pixel Value, Class\n0, sky\n1, road sign\n2, forêt"),
        (
            "csv",
            '\ufeffsep=;\r\nMy set;;\r\n;;\r\n"ID";"Name";\r\n0;sky;\r\n1,0;road sign;\r\n2;forêt;',
        ),
        ("csv", "name,id\nforêt,2.0\nsky,0.0\nroad sign,1.0\n"),
        ("csv", "class,\nsky,\nroad sign,\nforêt,\n"),
        ("json", '{"sky": 0, "road sign": 1, "forêt": 2}'),
        ("json", '{\n\t"0": "sky",\n\t"1": "road sign",\n\t"2": "for\\u00eat"\n}'),
        ("txt", "Class\nsky\nroad sign\nforêt"),
        ("yaml", "names: [sky, road sign, forêt]"),
        ("txt", "id name\n0 sky\n1 road sign\n2 forêt"),
        ("txt", "My set\nValue: Class\n0: sky\n1: road sign\n2: forêt"),
        ("csv", "sky,road sign,forêt\r\n"),
        ("txt", "sky, road sign, forêt"),
        ("json", '[{"name": "sky"}, {"name": "road sign"}, {"name": "forêt"}]'),
    ],
)
def test_names_in_any_form(put, suffix, text):
    entries = read_class_file(put(f"classes.{suffix}", text))
    assert [entry.name for entry in entries] == NAMES
    assert [entry.value for entry in entries] in ([None] * 3, [0, 1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "# label:color_rgb:parts:actions\nsky:0,0,255::\nroad:128,64,128::\n",
        "R G B Name\n0 0 255 sky\n128 64 128 road\n",
        "0 0 255\tsky\n128 64 128\t\troad\n",
        "name, r, g, b\nsky, 0, 0, 255\nroad, 128, 64, 128\n",
        "id;name;colour\n0;sky;#0000FF\n1;road;#804080\n",
        'sky,"0,0,255"\nroad,"128,64,128"\n',
    ],
)
def test_colours_in_any_form(put, text):
    entries = read_class_file(put("classes.txt", text))
    assert [(e.name, e.color) for e in entries] == [("sky", (0, 0, 255)), ("road", (128, 64, 128))]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no classes"),
        ("0,a\n0,b\n", "share the id 0"),
        ("0,a\nx,b\n", "whole number"),
        ("id,name\nn/a,sky\n1,road\n", "id of 'sky'"),
        ("id,name\n", "no classes"),
        ("a,300,0,0\n", "up to 255"),
        ("a,1,2\nb,3,4\n", "columns"),
        ("forêt".encode("cp1252"), "UTF-8"),
        pytest.param("a,1\n" * 100_001, "limit of 100,000", id="long"),
    ],
)
def test_faults_name_the_file(put, content, complaint):
    with pytest.raises(InputError, match=rf"classes\.csv: .*{complaint}"):
        read_class_file(put("classes.csv", content))


@pytest.mark.parametrize("table", ["id,name,rgb\n0,a,\n1,b,#010203", "name,r,g,b\na,,,\nb,1,2,3"])
def test_a_class_may_lack_its_colour(put, table):
    assert [entry.color for entry in read_class_file(put("classes.csv", table))] == [
        None,
        (1, 2, 3),
    ]


def test_names_may_start_with_numbers(put):
    names = ["background", "1 euro", "2 euro"]
    assert read_class_file(put("classes.txt", "\n".join(names))) == list(map(ClassEntry, names))


def test_outputs_have_colours_and_no_void_past_them(put):
    path = put("classes.csv", "id,name,colour\n255,void,\n2,leaf,#00b428\n0,ignore,\n1,soil,")
    assert read_outputs(path) == (
        ["ignore", "soil", "leaf"],
        ((0, 0, 0), (128, 0, 0), (0, 180, 40)),
    )


def test_the_legend_that_predict_writes_is_a_class_file(tmp_path):
    config = ModelConfig("espnet", 3, class_names=NAMES)
    ResultFolder(tmp_path, config, overlays=False, probabilities=False).claim([], overwrite=False)
    expected = list(map(ClassEntry, NAMES, range(3), config.palette))
    assert read_class_file(tmp_path / "classes.json") == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"sky": [0, 0, 255], "road": [128, 64, 128]}',
        '{"sky": "#0000ff", "road": "128,64,128"}',
        '{"#0000ff": "sky", "#804080": "road"}',
        '{"road": {"id": 1, "color": "#804080"}, "sky": {"id": 0, "color": "#0000ff"}}',
        '{"classes": [{"title": "sky", "id": 91, "color": "#0000FF"},'
        ' {"title": "road", "id": 17, "color": "#804080"}], "tags": []}',
    ],
)
def test_colours_in_json(put, text):
    entries = read_class_file(put("classes.json", text))
    assert [(e.name, e.color) for e in entries] == [("sky", (0, 0, 255)), ("road", (128, 64, 128))]


def test_a_huge_class_file_is_refused_by_its_size(put):
    with pytest.raises(InputError, match="limit of 2 MB"):
        read_class_file(put("classes.txt", "ab\n" * 2**20))
