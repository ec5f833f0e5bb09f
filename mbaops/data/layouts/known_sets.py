"""The classes of public data sets that ship without a class file."""

from mbaops.data.class_files import ClassEntry
from mbaops.models.config import default_palette

_VOC_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
VOC = [
    *map(ClassEntry, _VOC_NAMES, range(21), default_palette(21)),
    ClassEntry("void", 255, (224, 224, 192)),
]

CAMVID = [
    ClassEntry("Sky", 0, (128, 128, 128)),
    ClassEntry("Building", 1, (128, 0, 0)),
    ClassEntry("Pole", 2, (192, 192, 128)),
    ClassEntry("Road", 3, (128, 64, 128)),
    ClassEntry("Pavement", 4, (60, 40, 222)),
    ClassEntry("Tree", 5, (128, 128, 0)),
    ClassEntry("SignSymbol", 6, (192, 128, 128)),
    ClassEntry("Fence", 7, (64, 64, 128)),
    ClassEntry("Car", 8, (64, 0, 128)),
    ClassEntry("Pedestrian", 9, (64, 64, 0)),
    ClassEntry("Bicyclist", 10, (0, 128, 192)),
    ClassEntry("void", 11, (0, 0, 0)),
]

# The classes that are scored, in the order of their train ids, with their raw ids.
CITYSCAPES = [
    ClassEntry("road", 7, (128, 64, 128)),
    ClassEntry("sidewalk", 8, (244, 35, 232)),
    ClassEntry("building", 11, (70, 70, 70)),
    ClassEntry("wall", 12, (102, 102, 156)),
    ClassEntry("fence", 13, (190, 153, 153)),
    ClassEntry("pole", 17, (153, 153, 153)),
    ClassEntry("traffic light", 19, (250, 170, 30)),
    ClassEntry("traffic sign", 20, (220, 220, 0)),
    ClassEntry("vegetation", 21, (107, 142, 35)),
    ClassEntry("terrain", 22, (152, 251, 152)),
    ClassEntry("sky", 23, (70, 130, 180)),
    ClassEntry("person", 24, (220, 20, 60)),
    ClassEntry("rider", 25, (255, 0, 0)),
    ClassEntry("car", 26, (0, 0, 142)),
    ClassEntry("truck", 27, (0, 0, 70)),
    ClassEntry("bus", 28, (0, 60, 100)),
    ClassEntry("train", 31, (0, 80, 100)),
    ClassEntry("motorcycle", 32, (0, 0, 230)),
    ClassEntry("bicycle", 33, (119, 11, 32)),
]
