"""The manual agrees with the product: its examples run, and its commands, links and references are valid."""

import ast
import csv
import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import cache, partial, reduce
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import get_args
from unittest import mock

import nibabel
import numpy as np
import pytest
import tifffile
import typer
import yaml
from markdown_it import MarkdownIt

import dotseg
from dotseg.core.files import write_json
from dotseg.core.nuclei.instances import extract_instances
from dotseg.core.settings import Settings
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.launch.annotate import commands as annotate_commands
from dotseg.launch.annotate.server import AnnotationServer
from dotseg.launch.cli import app
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import StarterConfig, StudyConfig
from dotseg.launch.config.volumes import SweepConfig
from dotseg.launch.runs.stage import Stage

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCE_DIRECTORIES = (
    "datamodules",
    "launch",
    "postprocess",
    "mmdet_configs",
    "src/dotseg/core",
    "src/dotseg/inference",
)
COMMAND_PATTERN = re.compile(r"(dotseg|make|python -m|torchrun|srun) ")
SHORT_SCHEDULES = {"tracer": {"steps": 2, "rounds": 1}, "dense": {"steps": 4}}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def parse_markdown(page):
    """Return the block tokens of `page`, each followed by its inline tokens."""
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def list_code_blocks(page_name, language):
    tokens = parse_markdown(DOCS / page_name)
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def list_table_rows(page_name):
    """Return the cells of each row whose first cell starts with a code span."""
    lines = (DOCS / page_name).read_text("utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def list_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def list_commands(page):
    """Return the arguments of each command in the code blocks and code spans of `page`, except quoted errors."""
    lines = []
    for token in parse_markdown(page):
        if token.type in ("code_inline", "code_block") or token.info == "sh":
            lines += token.content.replace("\\\n", " ").splitlines()
    error_messages = list_quoted_errors()
    commands = [line for line in lines if COMMAND_PATTERN.match(line) and line not in error_messages]
    return [shlex.split(command, comments=True) for command in commands]


def list_quoted_errors():
    return [message for row in list_table_rows("troubleshooting.md") for message in list_code_spans(row[0])]


def parse_dotseg_arguments(arguments):
    """Parse `arguments` with the real command line parser, without running the command."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    command.make_context(name, arguments)


def parse_python_command(module_name, arguments):
    assert find_spec(module_name)
    if module_name == "benchmarks":
        for option, value in pairwise(arguments):
            if option.startswith("--"):
                Path(value).mkdir(exist_ok=True)  # the data options must name existing paths
        with mock.patch("typer.run"):
            run_benchmarks = runpy.run_module(module_name, run_name="__main__")["main"]
        benchmark_app = typer.Typer()
        benchmark_app.command()(run_benchmarks)
        typer.main.get_command(benchmark_app).make_context(module_name, arguments)


def parse_command(arguments):
    """Parse a documented command. For `make`, parse the commands that the Makefile would run."""
    program = Path(arguments[0]).name
    if program == "make":
        make = ["make", "--dry-run", "--no-print-directory", "--directory", ROOT, *arguments[1:]]
        environment = {"PATH": os.environ["PATH"]}  # without the ARGS of the `make test` that runs this
        recipe = subprocess.run(make, env=environment, capture_output=True, text=True, check=True).stdout
        for line in re.findall(r"^\S+/bin/(?:dotseg|python -m) .*", recipe, re.MULTILINE):
            parse_command(shlex.split(line))
    elif program == "python":
        parse_python_command(arguments[2], arguments[3:])
    elif program == "dotseg":
        parse_dotseg_arguments(arguments[1:])
    else:  # a launcher, which ends in `-m dotseg ...`
        parse_command(arguments[arguments.index("-m") + 1 :])


@parametrize_pages
def test_commands_parse(page):
    for arguments in list_commands(page):
        parse_command(arguments)


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("dotseg nuclei train images clicks", "MissingParameter"),
        ("dotseg volume misspelt", "KeyError"),
        ("make misspelt", "CalledProcessError"),
        ("make demo ARGS=--misspelt", "NoSuchOption"),
    ],
)
def test_parse_command_rejects_invalid_commands(command, expected_error):
    with pytest.raises(check=lambda error: type(error).__name__ == expected_error):
        parse_command(shlex.split(command))


def test_every_command_is_documented():
    def list_command_names(command, prefix=""):
        if not hasattr(command, "commands"):
            return [prefix]
        children = command.commands.items()
        return [name for key, child in children for name in list_command_names(child, f"{prefix} {key}")]

    documented = "\n".join(" ".join(arguments) for page in PAGES for arguments in list_commands(page))
    assert [name for name in list_command_names(typer.main.get_command(app)) if name not in documented] == []


def list_link_targets(page):
    tokens = [token for token in parse_markdown(page) if token.type in ("link_open", "image")]
    return [token.attrGet("href") or token.attrGet("src") for token in tokens]


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    tokens = parse_markdown(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_links_resolve(page):
    for target in list_link_targets(page):
        relative_path, _, anchor = target.partition("#")
        path = page.parent / relative_path if relative_path else page
        assert path.is_file(), target
        assert not anchor or anchor in list_anchors(path), target


def test_every_page_and_image_is_linked():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= set(list_link_targets(ROOT / "README.md"))
    linked_paths = {page.parent / target for page in PAGES for target in list_link_targets(page)}
    assert set(DOCS.glob("images/*")) <= linked_paths


def collect_setting_defaults(schema):
    """Return the default of each setting of `schema`, by dotted key."""
    defaults = {}
    for name, field in schema.model_fields.items():
        field_types = (field.annotation, *get_args(field.annotation))
        groups = [group for group in field_types if inspect.isclass(group) and issubclass(group, Settings)]
        if groups:
            defaults |= {f"{name}.{key}": value for key, value in collect_setting_defaults(groups[0]).items()}
        else:
            defaults[name] = field.get_default(call_default_factory=True)
    return defaults


def test_settings_page_lists_every_key_with_its_default():
    defaults = {}
    for schema in (StarterConfig, StudyConfig, SweepConfig):
        defaults |= collect_setting_defaults(schema)
    defaults["starter"] = True  # StudyConfig overrides it

    documented_keys = []
    for key_cell, default_cell, *_ in list_table_rows("settings.md"):
        keys = list_code_spans(key_cell)
        if keys[0].startswith("DOTSEG_"):
            continue
        group = keys[0].partition(".")[0]
        keys = [group + key if key.startswith(".") else key for key in keys]
        documented_keys += keys
        values = [defaults.get(key) for key in keys]
        if all(isinstance(value, bool | int | float | str) for value in values):  # other defaults are given in words
            assert yaml.safe_load(f"[{default_cell.replace('`', '')}]") == values, key_cell
    assert set(documented_keys) == set(defaults)


@pytest.mark.parametrize("page_name", ["clusters.md", "extending.md", "settings.md"])
def test_yaml_example_is_a_valid_config(page_name):
    (example,) = list_code_blocks(page_name, "yaml")
    Path("config.yaml").write_text(example)
    assert load_config(StudyConfig, Path("config.yaml")) != StudyConfig()


def format_signature(function):
    signature = inspect.signature(function)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(parameters)).replace("<factory>", "…")


def test_python_reference_lists_every_public_name_with_its_signature():
    documented_names = []
    for row in list_table_rows("python.md"):
        entry = row[0].strip("`")
        qualified_name = entry.partition("(")[0]
        attributes = qualified_name.split(".")
        documented_names.append(attributes[0])
        if entry != "DotsegError":
            assert entry == qualified_name + format_signature(reduce(getattr, attributes, dotseg))
    assert sorted(documented_names) == sorted(dotseg.__all__)


def test_troubleshooting_quotes_messages_from_the_source():
    strings = [(ROOT / "Makefile").read_text()]
    for directory in SOURCE_DIRECTORIES:
        for path in (ROOT / directory).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            strings += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    source_text = "\n".join(strings)
    fragments = [fragment.strip() for message in list_quoted_errors() for fragment in message.split("…")]
    assert len(fragments) > 30
    assert [fragment for fragment in fragments if fragment not in source_text] == []


def run_shell_blocks(page_name, cli, config_path):
    """Run the page's `sh` blocks, training with `config_path`, and return their standard output."""
    output = ""
    for line in "".join(list_code_blocks(page_name, "sh")).splitlines():
        arguments = shlex.split(line)[1:]
        if arguments[1] == "train" or arguments[:2] == ["nuclei", "annotate"]:
            arguments += ["--config", config_path]
        output += cli(*arguments).out
    return output


def generate_clicked_image(shape, seed):
    image, labels = generate_tissue(shape, np.random.default_rng(seed))
    return image, np.array([nucleus.centroid_xy for nucleus in extract_instances(labels)])


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_slides_walkthrough(cli, write_config, monkeypatch, skip_exports):
    Path("slides").mkdir()
    description = "Aperio Image Library\n|MPP = 0.25"
    region = {"type": "Polygon", "coordinates": [[(100, 28), (200, 28), (200, 128), (100, 128), (100, 28)]]}
    for index in range(4):
        image, points_xy = generate_clicked_image((128, 200), index)
        tifffile.imwrite(f"slides/case{index}.svs", image, tile=(64, 64), description=description, metadata=None)
        points = {"type": "MultiPoint", "coordinates": points_xy[(points_xy > (100, 28)).all(1)].tolist()}
        write_json(Path(f"qupath_clicks/case{index}.geojson"), [{"geometry": region}, {"geometry": points}])
        write_json(Path(f"regions/case{index}.geojson"), [{"geometry": region, "properties": {"name": "core"}}])

    def copy_clicks(*_):
        shutil.copytree("qupath_clicks", "clicks", dirs_exist_ok=True)

    # tests/launch/annotate/ covers the page itself.
    monkeypatch.setattr(annotate_commands, "run_in_background", lambda _: nullcontext())
    monkeypatch.setattr(AnnotationServer, "serve_forever", lambda _: None)
    monkeypatch.setattr(annotate_commands, "_wait_for_training", copy_clicks)
    with skip_exports():
        output = run_shell_blocks("your-slides.md", cli, write_config(**SHORT_SCHEDULES))

    assert "On the held-out images" in output
    assert min(float(click["x"]) for click in read_csv_rows("checked/case1.csv")) >= 100
    nucleus = read_csv_rows("results/case1.csv")[0]
    assert float(nucleus["area_um2"]) == pytest.approx(int(nucleus["area_px"]) / 16, abs=0.001)
    assert dotseg.load("model.dotseg").um_per_px == 0.25
    summary = read_csv_rows("results/summary.csv")[0]
    assert (summary["image"], summary["region"]) == ("case0.svs", "core")
    assert float(summary["per_mm2"]) == pytest.approx(int(summary["count"]) / 0.025**2, rel=1e-5)


def test_scans_walkthrough(cli, write_volume_config, scans, monkeypatch):
    def label_all_grids(_):
        for path in Path("grids").glob("*.grid.json"):
            labels = nibabel.load(scans / "labels" / path.name.replace("grid.json", "nii.gz")).dataobj
            path.write_text(serialise_grid(read_grid(path).fill_from_labels(np.asarray(labels), (1,))))

    monkeypatch.setattr(AnnotationServer, "serve_forever", label_all_grids)
    for name in ("scans", "new_scans"):
        Path(name).symlink_to(scans / "images")

    assert " mL ± " in run_shell_blocks("your-scans.md", cli, write_volume_config())
    assert len(read_csv_rows("masks/volumes.csv")) == len(read_csv_rows("results/volumes.csv")) == 6


def test_grid_file_example_is_readable():
    (example,) = list_code_blocks("formats.md", "json")
    Path("scan.grid.json").write_text(example)
    assert read_grid(Path("scan.grid.json")).sections[0].values.tolist() == [0, 7, 7, 1]


def test_python_example_trains_on_arrays(write_config, monkeypatch, skip_exports):
    images, clicks = zip(*(generate_clicked_image((96, 128), seed) for seed in range(4)), strict=True)
    classes = [["left" if x < 64 else "right" for x, _ in points_xy] for points_xy in clicks]
    config_path = write_config(**SHORT_SCHEDULES)
    monkeypatch.setattr(dotseg, "train", partial(dotseg.train, classes=classes, config=config_path))
    namespace = {"images": list(images), "clicks": list(clicks)}
    with skip_exports():
        exec(list_code_blocks("python.md", "python")[0], namespace)

    model = namespace["model"]
    prediction = namespace["prediction"]
    assert namespace["scores"]["images"] == 1
    assert model.classes == ["left", "right"]
    nucleus_count = prediction.labels.max()
    assert nucleus_count == len(prediction.scores) == len(prediction.classes) == len(prediction.centroids_xy) > 0
    assert np.array_equal(model.predict(np.moveaxis(images[0], 2, 0)).labels, prediction.labels)
    with pytest.raises(dotseg.DotsegError, match=r"shape \(N, 2\)"):
        dotseg.train("nuclei", images, [points_xy.T for points_xy in clicks], out="other")


def test_volume_model_predicts_the_same_mask_for_array_and_file(scans):
    settings = {"tracking": {"mode": "disabled"}, "default": {"width": 4, "steps": 3}}
    dotseg.train("volume", scans / "images", scans / "grids", out="run", **settings)
    path = scans / "images/scan_0_0.nii.gz"
    dotseg.predict("run", path, out="results")
    expected_mask = nibabel.load(f"results/{path.name}").dataobj

    model = dotseg.load("run")
    assert np.array_equal(model.predict(path), expected_mask)
    scan = nibabel.load(path)
    transposed_mask = model.predict(np.asarray(scan.dataobj).transpose(2, 0, 1), scan.affine[:, [2, 0, 1, 3]])
    assert np.array_equal(transposed_mask.transpose(1, 2, 0), expected_mask)
    with pytest.raises(dotseg.DotsegError, match="with its affine"):
        model.predict(np.zeros((4, 4, 4)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainer_example_produces_a_loadable_checkpoint(tissue):
    for name in ("images", "labels"):
        Path(name).symlink_to(tissue / name)
    script = list_code_blocks("python.md", "python")[1]
    replacements = {
        "steps_per_epoch=500": "steps_per_epoch=1, crop_px=64, batch_size=2",
        "max_epochs=12": "max_epochs=2, accelerator='cpu'",
        '{"encoder"': '{"pretrained": False, "crop_px": 64, "width": 8, "encoder_stages": 2, "encoder"',
    }
    for original, replacement in replacements.items():
        script = script.replace(original, replacement)
    namespace = {}
    exec(script, namespace)

    assert namespace["prediction"].labels.shape == (96, 112)
    assert namespace["model"].classes == list(namespace["data"].classes)


def test_custom_backbone_example_loads_without_its_source_file(cli, write_config, tissue):
    code_blocks = list_code_blocks("extending.md", "python")
    for name, code in zip(("my_config.py", "my_backbone.py"), code_blocks, strict=True):
        Path(name).write_text(code)
    Path("images").symlink_to(tissue / "images")
    images = [
        {"id": index, "file_name": path.name, "height": 96, "width": 112}
        for index, path in enumerate(tissue.glob("images/*"))
    ]
    square = {"category_id": 7, "segmentation": [[10, 10, 30, 10, 30, 30, 10, 30]]}
    annotations = [square | {"id": image["id"], "image_id": image["id"]} for image in images]
    categories = [{"id": 7, "name": "tumour"}]
    write_json(Path("instances.json"), {"images": images, "annotations": annotations, "categories": categories})
    overrides = {"model.test_cfg.rpn.max_per_img": 10, "model.roi_head.bbox_head.reg_class_agnostic": True}

    run_shell_blocks("extending.md", cli, write_config(mask_rcnn={"steps": 2, "overrides": overrides}))
    assert Stage(Path("run/detector")).record["result"]["radius_px"] == pytest.approx(np.sqrt(400 / np.pi), rel=0.03)
    assert "validation/mask_ap50" in Path("run/detector/curves.json").read_text()

    from mmdet.registry import MODELS  # importable once training has installed the adapter

    Path("my_backbone.py").unlink()
    Path("run").rename("moved")
    del sys.modules["my_backbone"]
    del MODELS.module_dict["MyBackbone"]
    model = dotseg.load("moved")
    assert model.classes == ["tumour"]
    backbone_source = inspect.getfile(type(model.detector.model.backbone))
    assert Path(backbone_source).resolve() == Path("moved/detector/code/my_backbone.py").resolve()
