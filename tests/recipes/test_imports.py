"""A key covers every local file that a method imports."""

import hashlib
import sys
from pathlib import Path

import pytest

from wudabench.errors import UserError
from wudabench.recipes.loader import snapshot_class
from wudabench.recipes.methods import load_method, resolve_method

CLASS_TEMPLATE = "class Mine:\n    def get_value(self):\n        {}\n"
CLASS_SOURCE = CLASS_TEMPLATE.format("return VALUE")
# Each has the class's path, the file that defines VALUE, and the other files.
LAYOUTS = {
    "sibling": (
        "a/m.py:Mine",
        "a/utils.py",
        {"a/m.py": "from utils import VALUE\n" + CLASS_SOURCE},
    ),
    "relative": ("a/m.py:Mine", "a/utils.py", {"a/m.py": "from .utils import *\n" + CLASS_SOURCE}),
    "inside a function": (
        "a/m.py:Mine",
        "a/utils.py",
        {"a/m.py": CLASS_TEMPLATE.format("import utils; return utils.VALUE")},
    ),
    "transitive": (
        "a/m.py:Mine",
        "a/lib/deep.py",
        {"a/m.py": "from utils import *\n" + CLASS_SOURCE, "a/utils.py": "from lib.deep import *"},
    ),
    "computed name": (
        "a/m.py:Mine",
        "a/utils.py",
        {"a/m.py": CLASS_TEMPLATE.format("return __import__('ut' + 'ils').VALUE")},
    ),
    "sys.path": (
        "a/m.py:Mine",
        "b/utils.py",
        {
            "a/m.py": "import sys, pathlib\nROOT = pathlib.Path(__file__).parents[1]\n"
            "sys.path.append(str(ROOT / 'b'))\nfrom utils import VALUE\n" + CLASS_SOURCE
        },
    ),
    "PYTHONPATH": (
        "a/m.py:Mine",
        "path/utils.py",
        {"a/m.py": "from utils import *\n" + CLASS_SOURCE},
    ),
    "re-export": (
        "lab.Mine",
        "path/lab/values.py",
        {
            "path/lab/__init__.py": "from .methods import Mine",
            "path/lab/methods.py": "from lab.values import VALUE\n" + CLASS_SOURCE,
        },
    ),
    "installed package": (
        "installed.Mine",
        "site-packages/installed/values.py",
        {"site-packages/installed/__init__.py": "from .values import VALUE\n" + CLASS_SOURCE},
    ),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [f"{tmp_path}/path", f"{tmp_path}/site-packages", *sys.path])


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def take_snapshot(class_path):
    return snapshot_class(f"{Path.cwd()}/{class_path}" if ":" in class_path else class_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_edit_to_an_imported_module_changes_the_key_and_the_code(layout):
    class_path, value_file, files = LAYOUTS[layout]
    references = []
    for value in (1, 2):
        write_files(files | {value_file: f"VALUE = {value}"})
        references.append(take_snapshot(class_path))
    assert references[0].identity != references[1].identity
    assert [reference.load()().get_value() for reference in [*references, references[0]]] == [
        1,
        2,
        1,
    ]


def test_key_of_a_one_file_method_is_the_hash_of_that_file():
    text = "import os, torch, yaml, wudabench.errors\n" + CLASS_SOURCE
    write_files({"path/one/__init__.py": "", "path/one/m.py": text, "path/one/unused.py": "X = 1"})
    Path("path/one/yaml").mkdir()
    expected = f"{hashlib.sha256(text.encode()).hexdigest()}:Mine"
    assert take_snapshot("path/one/m.py:Mine").identity == expected
    assert take_snapshot("one.m.Mine").identity == expected


def test_key_does_not_depend_on_the_directory():
    for directory in "ab":
        write_files({f"{directory}/m.py": "from . import utils", f"{directory}/utils.py": "X = 1"})
    assert take_snapshot("a/m.py:Mine").identity == take_snapshot("b/m.py:Mine").identity


def test_two_methods_import_different_modules_of_the_same_name():
    for directory in "ab":
        method = "from utils import VALUE\n" + CLASS_SOURCE
        write_files(
            {f"{directory}/m.py": method, f"{directory}/utils.py": f"VALUE = {directory!r}"}
        )
    values = [take_snapshot(f"{directory}/m.py:Mine").load()().get_value() for directory in "ab"]
    assert values == ["a", "b"]


def test_file_named_after_a_library_imports_the_library():
    write_files({"yaml.py": "from yaml import __version__ as VALUE\n" + CLASS_SOURCE})
    assert take_snapshot("yaml.py:Mine").load()().get_value()[0].isdigit()


def test_exit_at_import_is_an_error_that_names_the_class():
    write_files({"m.py": "raise SystemExit(3)"})
    with pytest.raises(UserError, match=r"cannot load .*m\.py:Mine: SystemExit"):
        take_snapshot("m.py:Mine").load()


def test_recipe_extends_another_by_its_relative_path():
    parent = "class_path: m.py:Mine\ninit_args: {a: 1, b: 2}\ntrainer: {gradient_clip_val: 1}"
    write_files(
        {"x/parent.yaml": parent, "y/child.yaml": "extends: ../x/parent.yaml\ninit_args: {b: 3}"}
    )
    child = load_method("y/child.yaml")
    assert child.class_path == f"{Path('x/m.py').resolve()}:Mine"
    assert child.init_args == {"a": 1, "b": 3}
    assert child.trainer.gradient_clip_val == 1


def test_recipes_that_extend_each_other_are_rejected():
    write_files({"a.yaml": "extends: b.yaml", "b.yaml": "extends: a.yaml"})
    with pytest.raises(UserError, match="extends itself"):
        load_method("a.yaml")


def test_dense_revision_replaces_the_vector_revision_except_for_bags_of_words():
    parent = "extends: dan\nrevision_for: {vectors: 2, dense: 5}"
    write_files({"parent.yaml": parent, "child.yaml": "extends: parent.yaml\nrevision: 2"})
    base = load_method("dan").revision

    def get_revision(settings, bag_of_words):
        setup = resolve_method(load_method("child.yaml"), settings, {}, {}, bag_of_words)
        return setup.method.revision - base

    assert get_revision({}, bag_of_words=True) == 2
    assert get_revision({}, bag_of_words=False) == 5
    assert get_revision({"backbone": "a/b"}, bag_of_words=True) == 5
    assert get_revision({"network": "convolutional", "widths": [1] * 5}, bag_of_words=False) == 1
